"""Named tensors that are read or computed only when they are looked up, so that a whole model is never in memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from regrow.base.errors import InputError

_BATCH_BYTES = 16 << 20
_PIECE_ENTRIES = 1 << 16


@dataclass(frozen=True)
class LazyTensor:
    """What is known of a tensor without having it, and the function that gives it."""

    dtype: torch.dtype
    shape: torch.Size
    load: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class LazyTensors(Mapping[str, Tensor]):
    """Every lookup loads its tensor anew, and nothing is kept. So `dict(tensors)` loads them all.

    `entries` has the dtypes and shapes, which cost nothing. `|` and the methods below load nothing either.
    """

    def __init__(self, entries: Mapping[str, LazyTensor]) -> None:
        self.entries = entries

    def __getitem__(self, name: str) -> Tensor:
        return self.entries[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __or__(self, other: Mapping[str, Tensor]) -> "LazyTensors":
        return LazyTensors({**self.entries, **lazy(other).entries})

    def only(self, names: Iterable[str]) -> "LazyTensors":
        """Those of these names that it has, in their order."""
        return LazyTensors({name: self.entries[name] for name in names if name in self.entries})

    def prefixed(self, prefix: str) -> "LazyTensors":
        return LazyTensors({prefix + name: entry for name, entry in self.entries.items()})

    def under(self, prefix: str) -> "LazyTensors":
        """Those whose names start with `prefix`, named without it."""
        names = [name for name in self.entries if name.startswith(prefix)]
        return LazyTensors({name.removeprefix(prefix): self.entries[name] for name in names})


def lazy(tensors: Mapping[str, Tensor]) -> LazyTensors:
    """Any tensors in the lazy form. Those that are in memory already are not copied."""
    if isinstance(tensors, LazyTensors):
        return tensors
    entries = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} is a {type(tensor).__name__}, and a checkpoint holds only tensors; make it one")
        entries[name] = LazyTensor(tensor.dtype, tensor.shape, partial(tensors.__getitem__, name))
    return LazyTensors(entries)


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Runs of its entries, so that arithmetic in a wider dtype needs no copy of it all. Views, if it is contiguous."""
    return tensor.reshape(-1).split(_PIECE_ENTRIES)


def in_batches(state: Mapping[str, Tensor]) -> Iterator[LazyTensors]:
    """A state dict in parts of about 16 MiB, or of one larger module. A module's own tensors stay together."""
    modules: dict[str, dict[str, LazyTensor]] = {}
    for name, entry in lazy(state).entries.items():
        modules.setdefault(name.rpartition(".")[0], {})[name] = entry
    batch: dict[str, LazyTensor] = {}
    size = 0
    for entries in modules.values():
        more = sum(entry.nbytes for entry in entries.values())
        if batch and size + more > _BATCH_BYTES:
            yield LazyTensors(batch)
            batch, size = {}, 0
        batch |= entries
        size += more
    if batch:
        yield LazyTensors(batch)
