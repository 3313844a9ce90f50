"""Grouping the inputs of `regrow predict` into timed requests."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Protocol, TypeVar

import torch

from regrow.base.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_USUAL_BATCH = 8
_BATCHES_SORTED_TOGETHER = 16


class Timer(Protocol):
    def request(self, count: int, unit: str) -> AbstractContextManager[None]:
        """Times one request, which is for `count` of a `unit` such as "tokens"."""


def request_size(batch: int | None, inputs: Iterable[object]) -> int:
    """The inputs in one request. For a stream the default is 1, so that no input waits for the next to arrive."""
    if batch is not None and batch < 1:
        raise InputError(f"batch is {batch}; give 1 or more")
    return batch or (_USUAL_BATCH if isinstance(inputs, Sequence) else 1)


def in_requests(
    serve: Callable[[list[Item]], Sequence[Result]],
    items: Iterable[Item],
    size: int,
    length: Callable[[Item], int],
    stopwatch: Timer,
    unit: str,
) -> Iterator[Result]:
    """Each item's result, in order. Items in a list are batched by similar `length`, to save padding."""
    at_a_time = size * _BATCHES_SORTED_TOGETHER if size > 1 and isinstance(items, Sequence) else size
    waiting = iter(items)
    while pool := list(islice(waiting, at_a_time)):
        order = sorted(range(len(pool)), key=lambda index: length(pool[index]))
        results: dict[int, Result] = {}
        for start in range(0, len(pool), size):
            chosen = order[start : start + size]
            with stopwatch.request(len(chosen), unit), torch.no_grad():
                results |= zip(chosen, serve([pool[index] for index in chosen]), strict=True)
        yield from (results[index] for index in range(len(pool)))
