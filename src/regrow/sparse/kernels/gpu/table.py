"""Which route a layer takes and how its kernels are launched. It follows from shapes and density, never from a clock.

A tile's shape decides the order of a sum, so a change here changes bits. The entries come from counting bytes and from
reading the compiled code; none has been timed. Every kernel fits the 99 KiB of shared memory of the smallest cards.
"""

from typing import NamedTuple

import torch

from regrow.sparse.kernels.plan import Plan

NARROWEST = 16  # the least side of a `tl.dot`, and the multiple at which Triton takes a size to be aligned
PANEL_ENTRIES = 2**24  # the most weights that the expanded route holds densely
GATHER_TARGETS = 16  # outputs for a program: a 32-byte sector of each row, at the least
_EXPANSION_PASSES = 4  # what expanding costs, in reads of the dense matrix from the L2 cache
_BUSY_PROGRAMS = 256  # enough for a large card; asking the card would give each model its own bits
_LEAST_SHARE = 512  # rows


class Tiling(NamedTuple):
    """A program takes `rows` rows and `features` gathered features at a time."""

    rows: int
    features: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        # Fusing multiplies with adds changes bits, and Triton's default depends on its version and the environment.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


class Entry(NamedTuple):
    expand_above: float  # the density at which a dense product should overtake the sparse one
    packed: bool  # whether a block's slice of a row is too short to read well, so that operands are transposed first
    spmm: Tiling
    sddmm: Tiling


TABLE = {
    ("half", 1): Entry(1 / 128, True, Tiling(128, 32, 4, 1), Tiling(128, 32, 4, 1)),
    ("half", 4): Entry(1 / 32, True, Tiling(128, 64, 4, 5), Tiling(64, 64, 4, 3)),
    ("half", 8): Entry(1 / 16, True, Tiling(128, 64, 4, 5), Tiling(64, 128, 4, 3)),
    ("half", 16): Entry(1 / 8, True, Tiling(256, 32, 4, 5), Tiling(64, 128, 4, 3)),
    ("half", 32): Entry(1 / 4, False, Tiling(256, 32, 4, 5), Tiling(64, 128, 4, 4)),
    ("half", 64): Entry(1 / 2, False, Tiling(128, 64, 4, 5), Tiling(32, 256, 8, 4)),
    ("tf32", 1): Entry(1 / 128, True, Tiling(128, 32, 4, 1), Tiling(128, 32, 4, 1)),
    ("tf32", 4): Entry(1 / 32, True, Tiling(128, 32, 4, 5), Tiling(32, 64, 4, 3)),
    ("tf32", 8): Entry(1 / 16, True, Tiling(128, 32, 4, 5), Tiling(32, 128, 4, 3)),
    ("tf32", 16): Entry(1 / 8, False, Tiling(128, 32, 4, 5), Tiling(32, 128, 4, 3)),
    ("tf32", 32): Entry(1 / 4, False, Tiling(128, 32, 4, 5), Tiling(32, 128, 4, 3)),
    ("tf32", 64): Entry(1 / 2, False, Tiling(64, 64, 4, 3), Tiling(32, 128, 4, 3)),
    ("fp32", 1): Entry(1 / 16, True, Tiling(128, 32, 4, 1), Tiling(128, 32, 4, 1)),
    ("fp32", 4): Entry(1 / 8, True, Tiling(128, 16, 4, 5), Tiling(16, 64, 4, 3)),
    ("fp32", 8): Entry(1 / 4, True, Tiling(128, 16, 4, 5), Tiling(16, 128, 4, 3)),
    ("fp32", 16): Entry(1 / 2, False, Tiling(128, 16, 4, 5), Tiling(16, 128, 4, 3)),
    ("fp32", 32): Entry(1 / 2, False, Tiling(64, 32, 4, 5), Tiling(16, 128, 4, 3)),
    ("fp32", 64): Entry(1 / 2, False, Tiling(64, 64, 8, 3), Tiling(16, 128, 8, 3)),
}
COPY = Tiling(64, 64, 4, 1)
REPAIR = Tiling(128, 16, 4, 1)
SCORES = {"half": Tiling(64, 128, 8, 3), "tf32": Tiling(32, 128, 8, 3), "fp32": Tiling(16, 64, 4, 3)}


def arithmetic(dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "half"
    # This also reflects `allow_tf32`, which itself raises once the newer setting has been used.
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"


def dot_precision(dtype: torch.dtype) -> str:
    return "tf32" if arithmetic(dtype) == "tf32" else "ieee"


def entry(dtype: torch.dtype, block: int) -> Entry:
    return TABLE[arithmetic(dtype), block]


def expands(plan: Plan, rows: int, dtype: torch.dtype) -> bool:
    """Whether the layer is dense enough, and has rows enough, to pay for expanding its weights."""
    count, block, _ = plan.values_shape
    density = count * block**2 / (plan.out_features * plan.in_features)
    return density > entry(dtype, block).expand_above and rows * density / block > _EXPANSION_PASSES


def fitted(tiling: Tiling, rows: int) -> Tiling:
    """The tiling, or its narrow form for a few rows. There are only the two, since each has to be compiled."""
    return tiling._replace(rows=NARROWEST) if rows <= NARROWEST else tiling


def row_share(rows: int, programs: int, tiling: Tiling) -> int:
    """How many rows one program sums for the weight gradient: all, unless that would leave the card idle."""
    shares = max(1, min(_BUSY_PROGRAMS // programs, rows // _LEAST_SHARE))
    return -(-rows // (shares * tiling.rows)) * tiling.rows
