# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""SDDMM, the weight gradient: `grad.T @ x`, at the pattern's blocks only."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrow.sparse.kernels.gpu import forms, table
from regrow.sparse.kernels.gpu.matrices import arguments, ceil_div, dot, load, locate
from regrow.sparse.kernels.plan import Plan


def weight_gradient(grad: Tensor, x: Tensor, rows: int, plan: Plan) -> Tensor:
    """The sum over `rows` rows, past which either matrix may be padded.

    A layer with few blocks shares its rows out among programs, whose fp32 sums are added afterwards.
    """
    nnz, block, _ = shape = plan.values_shape
    tiling = table.fitted(table.entry(x.dtype, block).sddmm, rows)
    if block == 1:
        kernel, programs = gather_sddmm_kernel, ceil_div(nnz, tiling.features)
        particulars = {}
    else:
        groups = forms.groups(plan, tiling.features // block)
        kernel, programs = block_sddmm_kernel, groups.shape[0] - 1
        particulars = {
            "groups": groups,
            "BLOCK": block,
            "WIDTH": max(block, table.NARROWEST),
            "PRECISION": table.dot_precision(x.dtype),
        }
    share = table.row_share(rows, programs, tiling)
    shares = ceil_div(rows, share)
    sums = x.new_empty(shape) if shares == 1 else x.new_empty(shares, *shape, dtype=torch.float32)
    kernel[(programs * shares,)](
        *arguments(grad), *arguments(x), sums, plan.positions, nnz, plan.block_columns, programs, share,
        ROWS=tiling.rows, SPAN=tiling.features, **tiling.options, **particulars,
    )  # fmt: skip
    return sums if shares == 1 else sums.sum(0).to(x.dtype)


@triton.jit(do_not_specialize=["nnz", "columns", "programs"])  # `programs` changes with every regrowth
def block_sddmm_kernel(
    grad, grad_rows, grad_features, grad_row_stride, grad_feature_stride,
    x, x_rows, x_features, x_row_stride, x_feature_stride,
    out, positions, nnz, columns, programs, share, groups,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Up to `SPAN // BLOCK` blocks of one row of the pattern, which all need the same slice of `grad`."""
    group, part = locate(programs)
    first = tl.load(groups + group)
    step = tl.arange(0, SPAN)[:, None]
    lane = tl.arange(0, WIDTH)[None, :]
    entry = first + step // BLOCK
    live = entry < tl.load(groups + group + 1)
    feature = (tl.load(positions + entry, mask=live, other=0) % columns) * BLOCK + step % BLOCK
    target = (tl.load(positions + first) // columns) * BLOCK + lane

    sums = tl.zeros((SPAN, WIDTH), tl.float32)
    for start in range(0, share, ROWS):
        row = part * share + start + tl.arange(0, ROWS)
        picked = load(x, x_rows, x_features, x_row_stride, x_feature_stride, row[None, :], feature, live)
        grads = load(
            grad, grad_rows, grad_features, grad_row_stride, grad_feature_stride, row[:, None], target, lane < BLOCK
        )
        sums = dot(picked, grads, sums, PRECISION)

    sums = tl.where((feature < x_features) & (target < grad_features), sums, 0.0)  # 0 times infinity is not 0
    offsets = (part * nnz + entry) * (BLOCK * BLOCK) + lane * BLOCK + step % BLOCK
    tl.store(out + offsets, sums.to(out.dtype.element_ty), mask=live & (lane < BLOCK))


@triton.jit(do_not_specialize=["nnz", "columns", "programs"])
def gather_sddmm_kernel(
    grad, grad_rows, grad_features, grad_row_stride, grad_feature_stride,
    x, x_rows, x_features, x_row_stride, x_feature_stride,
    out, positions, nnz, columns, programs, share,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """`SPAN` single weights. Most lie in one row of the pattern, so their loads of `grad` meet in the L1 cache."""
    group, part = locate(programs)
    entry = group.to(tl.int64) * SPAN + tl.arange(0, SPAN)
    position = tl.load(positions + entry, mask=entry < nnz, other=0)[:, None]
    target, feature = position // columns, position % columns

    terms = tl.zeros((SPAN, ROWS), tl.float32)
    for start in range(0, share, ROWS):
        row = part * share + start + tl.arange(0, ROWS)[None, :]
        picked = load(x, x_rows, x_features, x_row_stride, x_feature_stride, row, feature)
        grads = load(grad, grad_rows, grad_features, grad_row_stride, grad_feature_stride, row, target)
        terms += picked.to(tl.float32) * grads.to(tl.float32)
    tl.store(out + part * nnz + entry, tl.sum(terms, 1).to(out.dtype.element_ty), mask=entry < nnz)
