"""Handing tensors to the C++ kernels for inference, and the same integers in plain PyTorch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from regrow.sparse.kernels import cpu
from regrow.sparse.kernels.cpu import as_array, native
from regrow.sparse.pattern import Grid

MOST_INPUTS = 2**16
_ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number


def stamp(tensors: Iterable[Tensor | None]) -> list[tuple[int, int]]:
    """Changes when one of them is replaced or written to."""
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in tensors if each is not None]


def linear(grid: Grid, values: Tensor, positions: Tensor | None, scales: Tensor | None, bias: Tensor | None) -> Any:
    """A layer of floats, or of bytes with their `scales`. A dense one has no `positions`."""
    floats = (None if each is None else each.detach().float() for each in (scales, bias))
    arrays = map(as_array, (values.detach(), None if positions is None else positions.long(), *floats))
    return native().Linear(*arrays, grid.out_features, grid.in_features, grid.block_shape, cpu.variant())


def multiply(layer: Any, x: Tensor, outputs: int) -> Tensor:
    y = x.new_empty(*x.shape[:-1], outputs)
    layer.forward(as_array(x), as_array(y), torch.get_num_threads())
    return y


def look_up(values: Tensor, scales: Tensor, indices: Tensor) -> Tensor:
    """Rows of a table of bytes, as floats."""
    rows = scales.new_empty(*indices.shape, values.shape[1])
    indices = indices.long() if indices.dtype == torch.int32 else indices
    native().look_up(as_array(values), as_array(scales), as_array(indices), as_array(rows))
    return rows


def multiply_plainly(x: Tensor, integers: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """What `multiply` gives, to the bit on a CPU. Every sum of integers is exact in float64."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = (high - low + 1e-30) / 254
    inverse = 1 / step
    zero = _ROUNDER - low * inverse
    sums = (x * inverse + zero - zero).double() @ integers.T.double()
    y = sums.float() * (step * scales.float())
    return y if bias is None else y + bias.detach().float()
