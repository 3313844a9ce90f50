"""A teacher's results, kept for each sample from one epoch to the next.

A product's rounding depends on the other rows in it. So the teacher takes each sample alone, and then what was kept has
the bits of what a resumed run, or another replica, computes anew.
"""

from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

from regrow.base.pytree import map_tensors, tensors_in
from regrow.runs.digests import tensor_digest

_LEAST_EPOCHS = 3  # a short text alone takes about three times its share of a micro-batch
_MOST_BYTES = 4 * 2**30
_LEAST_FREE_BYTES = 2**30

Samples = list[tuple[str, Any]]
"""For each sample, a digest of its inputs, and its value so far."""


def is_worth_keeping(epochs: float, size: int) -> bool:
    """The answer changes the bits, so it follows from the recipe and the data, and never from the machine."""
    return epochs >= _LEAST_EPOCHS and size <= _MOST_BYTES


class Lessons:
    def __init__(self, separate: Callable[[Any], list[Any]]) -> None:
        self._separate = separate
        self._kept: dict[tuple[int, str], Any] = {}

    def samples_of(self, inputs: Any) -> Samples:
        return [("".join(map(tensor_digest, tensors_in(each))), each) for each in self._separate(inputs)]

    def through(self, block: int, samples: Samples, compute: Callable[[Any], Any]) -> Samples:
        """The samples after a block. Nothing more is kept while the machine is short of memory."""
        new = {key: compute(value) for key, value in samples if (block, key) not in self._kept}
        if new and psutil.virtual_memory().available >= _LEAST_FREE_BYTES:
            self._kept |= {(block, key): output for key, output in new.items()}
        return [(key, new[key] if key in new else self._kept[block, key]) for key, _ in samples]


def joined(outputs: Sequence[Any]) -> Any:
    """Pytrees of one form as one, along dimension 0."""
    if len(outputs) == 1:
        return outputs[0]
    columns = zip(*map(tensors_in, outputs), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns)), outputs[0])
