"""Where a sparse matrix's blocks are.

A pattern is `positions`: sorted, distinct indices `block_row * columns + block_column` into a `Grid`. The weights are
`values`, of shape `[len(positions), *block_shape]`, and are zero where a block reaches past the matrix's edge.

A convolution's matrix has the input channels of the kernel's first tap as its first columns, then those of the second,
and so on, row by row through the kernel. Each tap is padded to whole blocks, so that no block spans two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.rounding import ceil

BlockSize = int | tuple[int, int]
"""The side of a square, or outputs and inputs."""

SQUARES = (1, 4, 8, 16, 32, 64)
BLOCKS = (*SQUARES, (4, 1))
_TILE_ENTRIES = 2**22  # a tile's shape decides how its product rounds, so a change here changes patterns
_CHUNK_ENTRIES = 2**18  # changes no result


def require_density(density: Any, setting: str = "density") -> None:
    if not is_number(density) or not 0 < density <= 1:
        raise InputError(f"{setting} is {density!r}; give a fraction, such as 0.1 for 90% sparse")


def block_size(block: Any) -> BlockSize:
    """One of `BLOCKS`, from a side or from a pair of sides."""
    pair = tuple(block) if isinstance(block, tuple | list) else (block, block)
    if len(pair) == 2 and all(map(is_whole, pair)):
        size = int(pair[0]) if pair[0] == pair[1] else (int(pair[0]), int(pair[1]))
        if size in BLOCKS:
            return size
    raise InputError(f"block is {block!r}; choose from {', '.join(map(str, BLOCKS))}")


def block_shape(block: BlockSize) -> tuple[int, int]:
    return block if isinstance(block, tuple) else (block, block)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_whole(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


@dataclass(frozen=True)
class Grid:
    """A weight of `[out_features, in_features, *kernel]` as a matrix of blocks, which its edges may clip."""

    out_features: int
    in_features: int
    block: BlockSize
    kernel: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", block_size(self.block))
        unit = "channels" if self.kernel else "features"
        for side, size in ("in", self.in_features), ("out", self.out_features):
            if not is_whole(size):
                raise InputError(f"{side}_{unit} is {size!r}; give a whole number above 0")

    @classmethod
    def of(cls, shape: Sequence[int], block: BlockSize) -> Self:
        return cls(shape[0], shape[1], block, tuple(shape[2:]))

    @property
    def shape(self) -> torch.Size:
        """That of the dense weight."""
        return torch.Size([self.out_features, self.in_features, *self.kernel])

    @property
    def block_shape(self) -> tuple[int, int]:
        return block_shape(self.block)

    @property
    def block_outputs(self) -> int:
        return self.block_shape[0]

    @property
    def block_inputs(self) -> int:
        return self.block_shape[1]

    @property
    def block_area(self) -> int:
        return math.prod(self.block_shape)

    def outputs_of(self, rows: range) -> slice:
        """Those of some block rows."""
        return slice(rows.start * self.block_outputs, rows.stop * self.block_outputs)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def width(self) -> int:
        """The columns of the matrix, as the kernels count them."""
        return self.columns * self.block_inputs if self.kernel else self.in_features

    @property
    def rows(self) -> int:
        return -(-self.out_features // self.block_outputs)

    @property
    def columns(self) -> int:
        return -(-self.in_features // self.block_inputs) * self.taps

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def clipped(self) -> bool:
        return bool(self.out_features % self.block_outputs or self.in_features % self.block_inputs)

    @property
    def index_dtype(self) -> torch.dtype:
        return torch.int32 if self.size < 2**31 else torch.int64

    def count(self, density: float) -> int:
        """How many blocks are active at this density."""
        require_density(density)
        return ceil(density * self.size)

    def tiles(self) -> list[range]:
        """Tiles of whole block rows, each small enough to be held densely."""
        height = max(1, _TILE_ENTRIES // (self.columns * self.block_area))
        return [range(start, min(start + height, self.rows)) for start in range(0, self.rows, height)]

    def inside(self, positions: Tensor) -> Tensor:
        """For each entry of these blocks, whether it lies within the matrix: `[*positions.shape, *block_shape]`."""
        down, across = (torch.arange(side, device=positions.device) for side in self.block_shape)
        rows = (positions // self.columns).long()[..., None] * len(down) + down
        columns = (positions % (self.columns // self.taps)).long()[..., None] * len(across) + across
        return (rows < self.out_features)[..., :, None] & (columns < self.in_features)[..., None, :]

    def clip(self, values: Tensor, positions: Tensor) -> Tensor:
        """`values`, with zeros past the matrix's edge."""
        return values.masked_fill(~self.inside(positions), 0) if self.clipped else values

    def as_blocks(self, dense: Tensor) -> Tensor:
        """Some rows of the weight or its matrix as `[block rows, columns, *block_shape]`. It may be a view."""
        down, across = self.block_shape
        if dense.ndim > 2:
            dense = F.pad(dense.movedim(1, -1), (0, -self.in_features % across)).flatten(1)
        height, width = dense.shape
        if height % down or width % across:
            dense = F.pad(dense, (0, -width % across, 0, -height % down))
        return dense.unflatten(1, (-1, across)).unflatten(0, (-1, down)).transpose(1, 2)

    def take(self, dense: Tensor, positions: Tensor) -> Tensor:
        """The blocks of a dense weight at these positions."""
        return self.as_blocks(dense)[positions // self.columns, positions % self.columns].contiguous()

    def to_dense(self, values: Tensor, positions: Tensor) -> Tensor:
        blocks = values.new_zeros(self.size, *self.block_shape).index_copy(0, positions.long(), values)
        padded = blocks.unflatten(0, (self.rows, self.columns)).transpose(1, 2).flatten(2).flatten(0, 1)
        weight = padded.unflatten(1, (*self.kernel, -1)).movedim(-1, 1)[: self.out_features, : self.in_features]
        return weight.contiguous()

    def check(self, positions: Tensor, count: int, name: str) -> None:
        """Refuse anything but a pattern of `count` blocks. The kernels index memory by it, without looking."""
        if not isinstance(positions, Tensor) or positions.dtype not in (torch.int32, torch.int64):
            fault = f"is {getattr(positions, 'dtype', type(positions).__name__)}, not a tensor of int32 or int64"
        elif positions.shape != (count,):
            fault = f"has shape {list(positions.shape)}, but the layer has {count} blocks"
        elif positions.is_meta:
            return
        elif not 0 <= int(positions.min()) <= int(positions.max()) < self.size:
            fault = f"holds an index outside 0 to {self.size - 1}"
        elif not bool((positions[1:] > positions[:-1]).all()):
            fault = "holds an index that is repeated or out of order"
        else:
            return
        raise InputError(f"{name} {fault}; it is damaged, or from a layer of another size, density or block")


def chunks(length: int, area: int = 1) -> list[slice]:
    """Parts of `length` rows of `area` entries each, small enough that a copy of one takes little memory."""
    size = max(1, _CHUNK_ENTRIES // area)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def draw_positions(grid: Grid, count: int, generator: torch.Generator | None, taken: Tensor | None = None) -> Tensor:
    """`count` positions outside the pattern `taken`, each as likely as any other. Sorted, and on the CPU."""
    ranks = torch.empty(count, dtype=grid.index_dtype, device="cpu").numpy()
    active = ranks[:0] if taken is None else taken.numpy(force=True)
    found = 0
    while found < count:
        # `randint` over a narrower range may reduce 32 random bits, which favours low positions in a large grid.
        draws = torch.randint(2**62, (count - found,), generator=generator, device="cpu").numpy()
        draws %= grid.size - len(active) - found
        draws = draws.astype(ranks.dtype, copy=False)
        draws.sort()
        draws = draws[np.concatenate([[True], draws[1:] > draws[:-1]])]
        _skip_taken(draws, ranks[:found])
        ranks[found : found + len(draws)] = draws
        found += len(draws)
        ranks[:found].sort(kind="stable")  # linear on two sorted runs
    _skip_taken(ranks, active)
    return torch.from_numpy(ranks)


def _skip_taken(ranks: NDArray[Any], taken: NDArray[Any]) -> None:
    """Turn rising ranks, in place, into the whole numbers that have them among those not in the sorted `taken`."""
    end = len(ranks)
    for part in reversed(chunks(len(taken))):
        free_below = (taken[part] - np.arange(part.start, part.stop)).astype(ranks.dtype)
        start = int(np.searchsorted(ranks[:end], free_below[0]))
        ranks[start:end] += part.start + np.searchsorted(free_below, ranks[start:end], side="right")
        end = start
