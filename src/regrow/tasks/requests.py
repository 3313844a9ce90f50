"""Grouping the inputs of `regrow predict` into requests, which are timed in the same way for every task."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from regrow.base.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_USUAL_BATCH = 8
_BATCHES_SORTED_TOGETHER = 16


class Stopwatch:
    """Only the time inside requests counts: not loading the model, reading files or waiting for input."""

    def __init__(self) -> None:
        self._seconds: list[float] = []
        self._served: Counter[str] = Counter()

    @contextmanager
    def request(self, count: int, unit: str) -> Iterator[None]:
        """One request, for `count` of a `unit` such as "tokens"."""
        start = time.perf_counter()
        yield
        self._seconds.append(time.perf_counter() - start)
        self._served[unit] += count

    def report(self) -> dict[str, Any]:
        if not self._seconds:
            raise InputError("there was no input; give some after the model's path, or `-` and a line each on stdin")
        throughput = {f"{unit}_per_second": count / sum(self._seconds) for unit, count in self._served.items()}
        return throughput | {"latency_ms": latency_summary([1000 * seconds for seconds in self._seconds])}


def latency_summary(latencies: Sequence[float]) -> dict[str, float]:
    percentiles = {f"p{share:g}": float(np.percentile(latencies, share)) for share in (50, 99, 99.9)}
    return {"mean": float(np.mean(latencies)), "min": min(latencies), "max": max(latencies), **percentiles}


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
    stopwatch: Stopwatch,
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
