"""A pattern in few bytes: the distance from each block to the next. It is a stored format.

An entry counts the empty places before a block. The largest number of its type skips that many, and marks no block.
"""

import numpy as np
import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.sparse.pattern import Grid

_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)


def as_gaps(positions: Tensor) -> Tensor:
    """In the type that takes the fewest bytes, which from a density of 0.01 is one for a block."""
    empty = torch.from_numpy(np.diff(positions.numpy(force=True).astype(np.int64), prepend=-1) - 1)
    dtype = min(_TYPES, key=lambda dtype: dtype.itemsize * int((empty // torch.iinfo(dtype).max + 1).sum()))
    skip = torch.iinfo(dtype).max
    ends = (empty // skip + 1).cumsum(0) - 1
    gaps = torch.full((int(ends[-1]) + 1,), skip, dtype=dtype)
    gaps[ends] = (empty % skip).to(dtype)
    return gaps


def from_gaps(gaps: Tensor, grid: Grid, count: int, name: str) -> Tensor:
    """The positions of `count` blocks, checked."""
    if gaps.dtype not in _TYPES or gaps.ndim != 1:
        raise InputError(f"{name} is not a list of whole numbers; it is damaged")
    steps = gaps.numpy(force=True)
    marks = steps != torch.iinfo(gaps.dtype).max
    ends = np.add(steps, marks, dtype=np.int64)
    positions = torch.from_numpy(np.cumsum(ends, out=ends)[marks] - 1)
    grid.check(positions, count, name)
    return positions.to(grid.index_dtype)
