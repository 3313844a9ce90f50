"""A value as one buffer of bytes, for the trip between two processes of the same job.

Its structure is encoded as `base.encoding` describes, and its tensors travel as raw bytes: only the elements of
a view, in its standard format. They arrive on the CPU, in aligned parts of the buffer, and keep `requires_grad`.
The tensors on a GPU can instead be kept apart, in a second buffer there, so that they never pass through the host.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regrow.base.encoding import Tagged, Unsendable, decode, encode, unreadable

_ALIGNMENT = 64
_HEADER = struct.Struct("<qqq40x")  # where the tensors end, where all ends, and the length of the second buffer
_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if type(value) in (torch.dtype, torch.layout, torch.memory_format) and not str(value).startswith("torch.q")
}
_ARRAY_KINDS = "biufcmMSU"  # numbers, times and text, but not pointers to objects


def aligned(size: int) -> int:
    """`size` rounded up to the boundary on which PyTorch allocates, since some kernels' rounding depends on it."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def standard_format(tensor: Tensor) -> torch.memory_format:
    """Channels-last for images that are stored that way, since convolutions are faster on it, and else contiguous."""
    channels_last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if channels_last and not tensor.is_contiguous() else torch.contiguous_format


def pack(value: object) -> Tensor:
    """The bytes of `value`: a header, the tensors, and the structure. What is not data raises `Unsendable`."""
    return pack_apart(value, None)[0]


def pack_apart(value: object, gpu: torch.device | None) -> tuple[Tensor, Tensor]:
    """As `pack`, but the tensors on `gpu` go into a second buffer, which lies there too."""
    placed: list[tuple[bool, int, Tensor]] = []
    ends = [_HEADER.size, 0]

    def take_apart(item: Any) -> Tagged | None:
        if not isinstance(item, Tensor):
            return _parts_of_other(item)
        if item.is_quantized or item.is_nested or item.is_mkldnn:
            raise Unsendable("a quantised, nested or oneDNN tensor cannot be sent to another process; pass a plain one")
        if item.layout != torch.strided:
            return "sparse", (item.layout, item.shape, item.requires_grad, *_parts_of_sparse(item.detach().cpu()))
        if item.is_meta:
            return "meta", (str(item.dtype), list(item.shape), list(item.stride()), item.requires_grad)
        apart = item.device == gpu
        start = ends[apart]
        ends[apart] += aligned(item.nbytes)
        channels_last = standard_format(item) == torch.channels_last
        stored = item.detach().movedim(1, -1) if channels_last else item.detach()
        placed.append((apart, start, stored))
        parts = start, str(item.dtype), list(stored.shape), channels_last, item.requires_grad
        return "apart" if apart else "tensor", parts

    structure = encode(value, take_apart)
    buffer = torch.empty(ends[0] + len(structure), dtype=torch.uint8)
    second = buffer.new_empty(ends[1], device=gpu)
    raw = buffer.numpy()
    _HEADER.pack_into(raw.data, 0, ends[0], len(buffer), len(second))
    for apart, start, tensor in placed:
        _view(second if apart else buffer, start, tensor.dtype, tensor.shape).copy_(tensor)
        if not apart:
            raw[start + tensor.nbytes : start + aligned(tensor.nbytes)] = 0  # or the memory's old content would be sent
    raw.data[ends[0] :] = structure
    return buffer, second


def packed_lengths(start: Tensor) -> tuple[int, int]:
    """The lengths of the two buffers, from the first bytes of the first."""
    return _HEADER.unpack_from(start.numpy().data)[1:]


def unpack(buffer: Tensor, second: Tensor | None = None) -> Any:
    """The value that was packed. Bytes after its end are ignored. `second` is not read, so it may be filled later."""
    raw = buffer.numpy()
    try:
        end, length, _ = _HEADER.unpack_from(raw.data)
    except struct.error as error:
        raise unreadable(error) from error
    views = {tag: partial(_tensor, held) for tag, held in (("tensor", buffer), ("apart", second)) if held is not None}
    return decode(raw[end:length].tobytes(), _READERS | views)


def _parts_of_other(item: Any) -> Tagged | None:
    if isinstance(item, torch.Size):
        return "size", item
    if isinstance(item, torch.device):
        return "device", (str(item),)
    if isinstance(item, torch.dtype | torch.layout | torch.memory_format) and str(item) in _CONSTANTS:
        return "constant", (str(item),)
    if (type(item) in (np.ndarray, np.memmap) or isinstance(item, np.generic)) and item.dtype.kind in _ARRAY_KINDS:
        array = np.asarray(item)
        order: Any = "F" if np.isfortran(array) else "C"
        content = torch.from_numpy(np.frombuffer(bytearray(array.tobytes(order)), np.uint8))
        return "array", (content, array.dtype.str, list(array.shape), order, isinstance(item, np.generic))
    return None


def _parts_of_sparse(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values(), tensor.is_coalesced()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _tensor(buffer: Tensor, start: int, dtype: str, shape: list[int], channels_last: bool, tracked: bool) -> Tensor:
    stored = _view(buffer, start, _CONSTANTS[dtype], shape)
    # As views they would share a version counter, and writing to one would spoil a backward that needs another.
    return (stored.movedim(-1, 1) if channels_last else stored).data.requires_grad_(tracked)


def _meta(dtype: str, shape: list[int], strides: list[int], tracked: bool) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=_CONSTANTS[dtype], device="meta", requires_grad=tracked)


def _sparse(layout: torch.layout, shape: torch.Size, tracked: bool, *parts: Any) -> Tensor:
    """The indices are checked, since PyTorch's kernels would follow a wrong one out of the tensor's memory."""
    first, second, third = parts
    if layout == torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(first, second, shape, is_coalesced=third, check_invariants=True)
    else:
        tensor = torch.sparse_compressed_tensor(first, second, third, shape, layout=layout, check_invariants=True)
    return tensor.requires_grad_(tracked)


def _array(content: Tensor, dtype: str, shape: list[int], order: Any, is_scalar: bool) -> Any:
    array = np.frombuffer(content.numpy(), dtype).reshape(shape, order=order)  # it refuses a dtype of objects
    return array[()] if is_scalar else array


def _view(buffer: Tensor, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


_READERS: dict[str, Callable[..., Any]] = {
    "meta": _meta,
    "sparse": _sparse,
    "array": _array,
    "size": lambda *lengths: torch.Size(lengths),
    "device": torch.device,
    "constant": _CONSTANTS.__getitem__,
}
