# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""SpMM, a dense matrix times a sparse one: the forward pass and, on the transposed lines, the input gradient."""

import triton
import triton.language as tl
from torch import Tensor

from regrow.sparse.kernels.gpu import table
from regrow.sparse.kernels.gpu.forms import Lines
from regrow.sparse.kernels.gpu.matrices import arguments, ceil_div, dot, load, locate, store


def multiply(x: Tensor, values: Tensor, bias: Tensor | None, lines: Lines, y: Tensor) -> None:
    """Write `x @ lines.T + bias` to `y`. Rows that `x` has beyond those of `y` are padding."""
    block = values.shape[-1]
    if block == 1:
        gather(x, values, bias, lines, y)
        return
    tiling = table.fitted(table.entry(x.dtype, block).spmm, y.shape[0])
    block_spmm_kernel[(ceil_div(y.shape[1], block) * ceil_div(y.shape[0], tiling.rows),)](
        *arguments(x), *arguments(y), values, bias, *lines,
        BLOCK=block, WIDTH=max(block, table.NARROWEST), ROWS=tiling.rows, DEPTH=tiling.features,
        PRECISION=table.dot_precision(x.dtype), **tiling.options,
    )  # fmt: skip


def gather(
    x: Tensor, values: Tensor, bias: Tensor | None, lines: Lines, y: Tensor, probe: Tensor | None = None
) -> None:
    """As `multiply`, a weight at a time. Given a `probe`, it writes only the rows at which that is not finite."""
    whole, targets = table.entry(x.dtype, 1).spmm, table.GATHER_TARGETS
    tiling = table.fitted(whole, y.shape[0])
    depth = whole.rows * whole.features // (tiling.rows * targets)  # fewer rows leave room for more weights
    gather_spmm_kernel[(ceil_div(y.shape[1], targets) * ceil_div(y.shape[0], tiling.rows),)](
        *arguments(x), *arguments(y), values, bias, *lines, probe,
        BLOCK=values.shape[-1], TARGETS=targets, ROWS=tiling.rows, DEPTH=depth, **tiling.options,
    )  # fmt: skip


@triton.jit
def weight_addresses(values, order, entry, live, target, source, BLOCK: tl.constexpr):
    """Where each `live` entry of a line keeps its weight from `source` to `target`, both counted within the block."""
    if order is None:
        offsets = entry.to(tl.int64) * (BLOCK * BLOCK) + target * BLOCK + source
    else:
        index = tl.load(order + entry, mask=live, other=0)
        offsets = index.to(tl.int64) * (BLOCK * BLOCK) + source * BLOCK + target
    return values + offsets


@triton.jit
def block_spmm_kernel(
    x, x_rows, x_features, x_row_stride, x_feature_stride,
    y, y_rows, y_features, y_row_stride, y_feature_stride,
    values, bias, starts, sources, order,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One line for `ROWS` rows. A step lays `DEPTH // BLOCK` of its blocks end to end, each padded to `WIDTH` outputs.

    Neighbouring programs take the same rows, so those come from memory once and from the L2 cache after that.
    """
    line, row_tile = locate(tl.cdiv(y_features, BLOCK))
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, WIDTH)[None, :]
    step = tl.arange(0, DEPTH)
    stop = tl.load(starts + line + 1)

    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(tl.load(starts + line), stop, DEPTH // BLOCK):
        entry = first + step // BLOCK
        live = entry < stop
        feature = tl.load(sources + entry, mask=live, other=0) * BLOCK + step % BLOCK
        picked = load(x, x_rows, x_features, x_row_stride, x_feature_stride, row, feature[None, :], live[None, :])
        places = weight_addresses(values, order, entry[:, None], live[:, None], lane, step[:, None] % BLOCK, BLOCK)
        weights = tl.load(places, mask=(live & (feature < x_features))[:, None] & (lane < BLOCK), other=0.0)
        sums = dot(picked, weights, sums, PRECISION)

    target = line * BLOCK + lane
    if bias is not None:
        sums += tl.load(bias + target, mask=target < y_features, other=0.0).to(tl.float32)
    store(y, y_rows, y_features, y_row_stride, y_feature_stride, row, target, sums, lane < BLOCK)


@triton.jit
def gather_spmm_kernel(
    x, x_rows, x_features, x_row_stride, x_feature_stride,
    y, y_rows, y_features, y_row_stride, y_feature_stride,
    values, bias, starts, sources, order, probe,
    BLOCK: tl.constexpr, TARGETS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`TARGETS` outputs for `ROWS` rows, without tensor cores. All walk their lines in step, `DEPTH` weights a time."""
    target_tile, row_tile = locate(tl.cdiv(y_features, TARGETS))
    row = row_tile * ROWS + tl.arange(0, ROWS)
    target = target_tile * TARGETS + tl.arange(0, TARGETS)
    written = row < y_rows
    if probe is not None:
        written = ~(tl.abs(tl.load(probe + row, mask=written, other=0.0).to(tl.float32)) < float("inf"))
        if tl.max(written.to(tl.int32)) == 0:
            return

    start = tl.load(starts + target // BLOCK, mask=target < y_features, other=0)
    stop = tl.load(starts + target // BLOCK + 1, mask=target < y_features, other=0)
    terms = tl.zeros((DEPTH, TARGETS, ROWS), tl.float32)
    for first in range(0, tl.max(stop - start) * BLOCK, DEPTH):
        step = first + tl.arange(0, DEPTH)[:, None, None]
        entry = start[None, :, None] + step // BLOCK
        live = entry < stop[None, :, None]
        feature = tl.load(sources + entry, mask=live, other=0) * BLOCK + step % BLOCK
        picked = load(x, x_rows, x_features, x_row_stride, x_feature_stride, row[None, None, :], feature, live)
        places = weight_addresses(values, order, entry, live, target[None, :, None] % BLOCK, step % BLOCK, BLOCK)
        weights = tl.load(places, mask=live & (feature < x_features), other=0.0)
        terms += picked.to(tl.float32) * weights.to(tl.float32)

    sums = tl.sum(terms, 0)
    if bias is not None:
        sums += tl.load(bias + target, mask=target < y_features, other=0.0).to(tl.float32)[:, None]
    store(y, y_rows, y_features, y_row_stride, y_feature_stride, row[None, :], target[:, None], sums, written[None, :])
