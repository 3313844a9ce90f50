"""What identifies a data set: its content, wherever it lies."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_intdigest

from regrow.base.pytree import parts_of
from regrow.base.seeding import derive_seed
from regrow.base.task import BatchedData
from regrow.data.batches import (
    MicroBatch,
    as_in_a_worker,
    count_samples,
    holds_plain_tensors,
    read_item,
    unwrap_subsets,
)
from regrow.runs.digests import bytes_of, tensor_digest

_SAMPLED_ITEMS = 32

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    former: Callable[[], str] = field(compare=False)
    """Gives what version 0.1 recorded for this data."""
    sampled: bool = False
    """It covers only some items, and the others are the same each time that they are read."""


def fingerprint(data: Any, where: str = "the data set") -> Fingerprint:
    """A digest of the data that is the same in every process. `where` names the data in error messages.

    It covers a `TensorDataset` whole, and a data set that has a `fingerprint` method is taken at its word. Of any other
    it covers the length and a fixed sample of the items, since reading them all could take hours.
    """
    length = count_samples(data, where)
    whole, chosen = unwrap_subsets(data)
    if isinstance(whole, BatchedData):

        def of_subset(digest: str) -> str:
            return digest if chosen is None else _digest((digest, chosen))

        return Fingerprint(of_subset(whole.fingerprint()), lambda: of_subset(whole.former_fingerprint()))
    if holds_plain_tensors(whole):
        digest = _digest((whole.tensors, chosen))
        return Fingerprint(digest, lambda: digest)
    if callable(getattr(data, "fingerprint", None)):
        return Fingerprint(_digest((length, data.fingerprint())), lambda: _of_sample(data, length).former())
    return _of_sample(data, length)


def batch_digest(step: int, batch: MicroBatch) -> int:
    """64 bits, quick enough to take at every step. A sum of them does not depend on who read which."""
    digest = xxh3_64(b"%d %d" % (step, batch.index))
    for part in (batch.inputs, batch.target):
        text = _quick_digest(part) if isinstance(part, Tensor) else "\0".join(_content(part, _quick_digest))
        digest.update(text.encode())
    return digest.intdigest()


def _quick_digest(tensor: Tensor) -> str:
    try:
        content = tensor.numpy()
    except (TypeError, RuntimeError):  # such as bf16, or a sparse tensor
        content = bytes_of(tensor.to_dense()).numpy()
    return f"{content.shape}{xxh3_64_intdigest(np.ascontiguousarray(content).data)}"


def _of_sample(data: Any, length: int) -> Fingerprint:
    with as_in_a_worker():
        first, again = _read_sample(data, length), _read_sample(data, length)
    if first == again:
        digest = _digest((length, [hashlib.sha256("\0".join(item).encode()).hexdigest() for item in first]))
        return Fingerprint(digest, lambda: digest, sampled=length > _SAMPLED_ITEMS)
    log.warning(
        f"{type(data).__name__} gives other items when it is read twice from the same seed, so runs on it cannot be "
        "repeated; draw from the global generators of torch, NumPy or random"
    )
    # Its labels, say, may still be the same each time.
    fields = zip(zip(*first, strict=False), zip(*again, strict=False), strict=False)
    return Fingerprint(_digest((length, [one for one, other in fields if one == other])), lambda: _digest(length))


def _read_sample(data: Any, length: int) -> list[list[str]]:
    """The content of one item from each of some equal stretches, which is every item of a small data set."""
    count = min(length, _SAMPLED_ITEMS)
    stretches = [range(length * part // count, length * (part + 1) // count) for part in range(count)]
    indices = [stretch[derive_seed("fingerprint", stretch.start) % len(stretch)] for stretch in stretches]
    return [list(_content(read_item(data, index, ("fingerprint",)), tensor_digest)) for index in indices]


def _digest(value: Any) -> str:
    return hashlib.sha256("\0".join(_content(value, tensor_digest)).encode()).hexdigest()


def _content(value: Any, of_tensor: Callable[[Tensor], str]) -> Iterator[str]:
    """Strings that describe a value's content. An object's `repr` will not do: it may hold an address or a path."""
    if isinstance(value, Tensor):
        yield of_tensor(value.to_dense())
    elif value is None or isinstance(value, int | float | str | bytes):
        yield repr(value.item() if isinstance(value, np.generic) else value)
    elif isinstance(value, PurePath):
        yield repr(value.name)
    elif hasattr(value, "__array_interface__"):  # NumPy's arrays and numbers, and Pillow's images
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}"
        if array.dtype.hasobject:
            yield from _content(array.tolist(), of_tensor)
        else:
            yield hashlib.sha256(array.tobytes()).hexdigest()
    else:
        yield "("
        for key, part in sorted(parts_of(value), key=lambda pair: str(pair[0])):
            yield repr(key)
            yield from _content(part, of_tensor)
        yield ")"
