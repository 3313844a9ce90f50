# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""RigL's growth scores. A tile of the dense gradient is summed and pooled in registers, and only scores are stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrow.sparse.kernels.gpu import table
from regrow.sparse.kernels.gpu.matrices import arguments, ceil_div, dot, load, locate, store


def pooled_magnitudes(x: Tensor, grad: Tensor, block: int, pooling: str) -> Tensor:
    targets, features = grad.shape[1], x.shape[1]
    scores = x.new_empty(ceil_div(targets, block), ceil_div(features, block), dtype=torch.float32)
    if not x.shape[0]:
        return scores.zero_()
    tiling = table.SCORES[table.arithmetic(x.dtype)]
    scores_kernel[(ceil_div(targets, tiling.features) * ceil_div(features, tiling.features),)](
        *arguments(grad), *arguments(x), *arguments(scores),
        BLOCK=block, ROWS=tiling.rows, TILE=tiling.features, POOLING=pooling, PRECISION=table.dot_precision(x.dtype),
        **tiling.options,
    )  # fmt: skip
    return scores


@triton.jit
def scores_kernel(
    grad, grad_rows, grad_features, grad_row_stride, grad_feature_stride,
    x, x_rows, x_features, x_row_stride, x_feature_stride,
    out, out_rows, out_columns, out_row_stride, out_column_stride,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, POOLING: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    target_tile, feature_tile = locate(tl.cdiv(grad_features, TILE))
    target = target_tile * TILE + tl.arange(0, TILE)[:, None]
    feature = feature_tile * TILE + tl.arange(0, TILE)[None, :]

    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, x_rows, ROWS):
        row = start + tl.arange(0, ROWS)
        grads = load(grad, grad_rows, grad_features, grad_row_stride, grad_feature_stride, row[None, :], target)
        inputs = load(x, x_rows, x_features, x_row_stride, x_feature_stride, row[:, None], feature)
        sums = dot(grads, inputs, sums, PRECISION)

    # Past the matrix's edge the sums are 0, or NaN beside an entry of the same block that is not finite either.
    SIDE: tl.constexpr = TILE // BLOCK
    block_row = target_tile * SIDE + tl.arange(0, SIDE)[:, None]
    block_column = feature_tile * SIDE + tl.arange(0, SIDE)[None, :]
    blocks = tl.reshape(tl.abs(sums), (SIDE, BLOCK, SIDE, BLOCK))
    if POOLING == "max":
        scores = tl.max(tl.max(tl.where(blocks == blocks, blocks, float("inf")), 3), 1)  # `tl.max` passes over NaN
    else:
        scores = tl.sum(tl.sum(blocks, 3), 1)
    if POOLING == "avg":
        height = tl.minimum(grad_features - block_row * BLOCK, BLOCK)
        width = tl.minimum(x_features - block_column * BLOCK, BLOCK)
        scores /= tl.maximum(height * width, 1).to(tl.float32)
    store(out, out_rows, out_columns, out_row_stride, out_column_stride, block_row, block_column, scores)
