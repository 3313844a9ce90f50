"""Any Python value as one buffer of bytes, for the trip between two processes of the same job.

The value's structure is pickled, as in `torch.distributed`'s own object collectives, but its tensors travel as raw
bytes: only the elements of a view, in its standard format. They arrive on the CPU, in aligned parts of the buffer, and
keep `requires_grad`. Nothing that is read from disk ever comes through here.
"""

import io
import math
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor

_ALIGNMENT = 64


def aligned(size: int) -> int:
    """`size` rounded up to the boundary on which PyTorch allocates, since some kernels' rounding depends on it."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def standard_format(tensor: Tensor) -> torch.memory_format:
    """Channels-last for a batch of images that lies so, since convolutions are faster on it, and else contiguous."""
    lies_so = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if lies_so and not tensor.is_contiguous() else torch.contiguous_format


def pack(value: object) -> Tensor:
    """The bytes of `value`: where its tensors end and where all ends, the tensors, and the structure."""
    try:
        return _pack(value, pickle.Pickler)
    except (pickle.PicklingError, AttributeError):  # a class that cannot be imported, as from a notebook, goes whole
        return _pack(value, cloudpickle.Pickler)


def _pack(value: object, pickler: Any) -> Tensor:
    placed: list[tuple[int, Tensor]] = []
    end = _ALIGNMENT

    class Packer(pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> object:
            nonlocal end
            if not isinstance(item, Tensor) or item.layout != torch.strided or item.is_meta:
                return None  # a sparse one pickles as its dense parts, and a meta one has no elements
            start, end = end, end + aligned(item.nbytes)
            channels_last = standard_format(item) == torch.channels_last
            stored = item.detach().movedim(1, -1) if channels_last else item.detach()
            placed.append((start, stored))
            return start, item.dtype, tuple(stored.shape), channels_last, item.requires_grad

    structure = io.BytesIO()
    Packer(structure).dump(value)
    buffer = torch.empty(end + structure.tell(), dtype=torch.uint8)
    _view(buffer, 0, torch.int64, (2,)).copy_(torch.tensor([end, len(buffer)]))
    for start, tensor in placed:
        _view(buffer, start, tensor.dtype, tensor.shape).copy_(tensor)
    buffer[end:] = torch.frombuffer(structure.getbuffer(), dtype=torch.uint8)
    return buffer


def packed_length(start: Tensor) -> int:
    """The length of what `pack` gave, from its first bytes."""
    return int(_view(start, 8, torch.int64, ()))


def unpack(buffer: Tensor) -> Any:
    """The value that `pack` was given. Bytes after its end are ignored."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: tuple[int, torch.dtype, tuple[int, ...], bool, bool]) -> Tensor:
            start, dtype, shape, channels_last, requires_grad = key
            stored = _view(buffer, start, dtype, shape)
            # As views they would share a version counter, and writing to one would spoil a backward that needs another.
            return (stored.movedim(-1, 1) if channels_last else stored).data.requires_grad_(requires_grad)

    end = int(_view(buffer, 0, torch.int64, ()))
    return Unpacker(io.BytesIO(buffer[end:].numpy().tobytes())).load()


def _view(buffer: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
