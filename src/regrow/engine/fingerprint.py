"""What identifies a data set: its content, wherever it lies."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from regrow.base.nest import parts_of
from regrow.base.seeding import derive_seed
from regrow.engine.batches import as_in_a_worker, count_samples, holds_plain_tensors, read_item, unwrap_subsets
from regrow.engine.task import BatchedData
from regrow.runs.digests import tensor_digest

_SAMPLED_ITEMS = 32

log = logging.getLogger("regrow")


def fingerprint(data: Any, where: str = "the data set") -> str:
    """A digest that is the same in every process. `where` is what a refusal calls the data.

    It covers regrow's own data sets and a `TensorDataset` whole. Of any other it covers the length and a fixed sample
    of the items, since reading them all could take hours.
    """
    length = count_samples(data, where)
    whole, chosen = unwrap_subsets(data)
    if isinstance(whole, BatchedData):
        return whole.fingerprint() if chosen is None else _digest((whole.fingerprint(), chosen))
    if holds_plain_tensors(whole):
        return _digest((whole.tensors, chosen))
    with as_in_a_worker():
        first, again = _digest_sample(data, length), _digest_sample(data, length)
    if first == again:
        return _digest((length, first))
    log.warning(
        f"{type(data).__name__} gives other items when it is read twice from the same seed, so runs on it cannot be "
        "repeated, and only its length identifies it; draw from the global generators of torch, NumPy or random"
    )
    return _digest(length)


def _digest_sample(data: Any, length: int) -> list[str]:
    """One item from each of some equal stretches, which is every item of a small data set."""
    count = min(length, _SAMPLED_ITEMS)
    stretches = [range(length * part // count, length * (part + 1) // count) for part in range(count)]
    indices = [stretch[derive_seed("fingerprint", stretch.start) % len(stretch)] for stretch in stretches]
    return [_digest(read_item(data, index, ("fingerprint",))) for index in indices]


def _digest(value: Any) -> str:
    return hashlib.sha256("\0".join(_content(value)).encode()).hexdigest()


def _content(value: Any) -> Iterator[str]:
    """What can be told of a value without its `repr`, which may hold an address or a path."""
    if isinstance(value, Tensor):
        yield tensor_digest(value.to_dense())
    elif value is None or isinstance(value, int | float | str | bytes):
        yield repr(value.item() if isinstance(value, np.generic) else value)
    elif isinstance(value, PurePath):
        yield repr(value.name)
    elif hasattr(value, "__array_interface__"):  # NumPy's arrays and numbers, and Pillow's images
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}"
        yield from _content(array.tolist()) if array.dtype.hasobject else [hashlib.sha256(array.tobytes()).hexdigest()]
    else:
        yield "("
        for key, part in sorted(parts_of(value), key=lambda pair: str(pair[0])):
            yield repr(key)
            yield from _content(part)
        yield ")"
