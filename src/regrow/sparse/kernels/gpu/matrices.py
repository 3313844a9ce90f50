# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""How a kernel reads and writes a `[rows, features]` matrix, and laying one out so that it reads it fast.

A matrix is five arguments: its address, its two sizes and its two strides. Triton compiles a kernel anew for strides of
1 and for multiples of 16, so one source gives vector loads along either side. Offsets are always in 64 bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from regrow.sparse.kernels.gpu import table
from regrow.sparse.kernels.gpu.table import NARROWEST


def ceil_div(total: int, part: int) -> int:
    """`triton.cdiv`, without the microseconds that it takes on the host."""
    return -(-total // part)


def arguments(matrix: Tensor) -> tuple[Tensor | int, ...]:
    return matrix, *matrix.shape, *matrix.stride()


@triton.jit
def load(matrix, rows, features, row_stride, feature_stride, row, feature, wanted=True):
    """The entries at `row` and `feature`, which broadcast, with zeros past the edges and where not `wanted`."""
    offsets = row.to(tl.int64) * row_stride + feature.to(tl.int64) * feature_stride
    return tl.load(matrix + offsets, mask=(row < rows) & (feature < features) & wanted, other=0.0)


@triton.jit
def store(matrix, rows, features, row_stride, feature_stride, row, feature, tile, wanted=True):
    offsets = row.to(tl.int64) * row_stride + feature.to(tl.int64) * feature_stride
    tl.store(matrix + offsets, tile.to(matrix.dtype.element_ty), mask=(row < rows) & (feature < features) & wanted)


@triton.jit
def dot(left, right, sums, PRECISION: tl.constexpr):
    """`sums + left @ right`. Tensor cores truncate fp32 to TF32, which would shrink every product, so round first."""
    if PRECISION == "tf32":
        left, right = _nearest_tf32(left), _nearest_tf32(right)
    return tl.dot(left, right, sums, input_precision=PRECISION)


@triton.jit
def _nearest_tf32(tile):
    rounded = ((tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(tile == tile, rounded, tile)  # the carry would turn a NaN into a number


@triton.jit
def locate(inner):
    """This program's place in a grid whose first side is `inner`. A real second side would end at 65,535."""
    return tl.program_id(0) % inner, (tl.program_id(0) // inner).to(tl.int64)


def readable(matrix: Tensor, packed: bool) -> Tensor:
    """The matrix if it need not be `packed` and its rows are aligned. Else a copy with each feature's rows together.

    The copy has rows of zeros up to a multiple of 16, which add nothing to a gradient and keep its loads whole.
    """
    rows, features = matrix.shape
    if not packed and matrix.stride(1) == 1 and (features | matrix.stride(0) | matrix.data_ptr()) % NARROWEST == 0:
        return matrix
    copy, tiling = matrix.new_empty(features, rows + -rows % NARROWEST).T, table.COPY
    copy_kernel[(ceil_div(rows, tiling.rows) * ceil_div(features, tiling.features),)](
        *arguments(matrix), *arguments(copy), ROWS=tiling.rows, FEATURES=tiling.features, **tiling.options
    )
    return copy


@triton.jit
def copy_kernel(
    x, x_rows, x_features, x_row_stride, x_feature_stride,
    y, y_rows, y_features, y_row_stride, y_feature_stride,
    ROWS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    feature_tile, row_tile = locate(tl.cdiv(x_features, FEATURES))
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    feature = feature_tile * FEATURES + tl.arange(0, FEATURES)[None, :]
    tile = load(x, x_rows, x_features, x_row_stride, x_feature_stride, row, feature)
    store(y, y_rows, y_features, y_row_stride, y_feature_stride, row, feature, tile)
