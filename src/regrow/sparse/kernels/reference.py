"""The back end for any device and dtype, in plain PyTorch. It is slow, but its memory too follows the non-zeros."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from regrow.sparse.kernels.plan import Gradients, Plan
from regrow.sparse.pattern import Grid

_CHUNK_ELEMENTS = 1 << 20


def forward(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        rows, columns = plan.coordinates()
        y = _spmm(_clipped(values, plan), _to_blocks(x, plan.block_inputs), columns, rows, plan.out_features)
        return _like(y if bias is None else y + bias, x)


def backward(grad: Tensor, x: Tensor, values: Tensor, plan: Plan, needed: Sequence[bool]) -> Gradients:
    grad_x = grad_values = grad_bias = None
    with torch.autocast(x.device.type, enabled=False):
        rows, columns = plan.coordinates()
        grad_blocks = _to_blocks(grad, plan.block_outputs)
        if needed[0]:
            grad_x = _like(_spmm(_clipped(values, plan).mT, grad_blocks, rows, columns, plan.in_features), x)
        if needed[1]:
            x_blocks = _to_blocks(x, plan.block_inputs)
            sddmm = x_blocks.new_empty(values.shape)
            for chunk in _chunks(len(values), x_blocks):
                sddmm[chunk] = grad_blocks[rows[chunk]] @ x_blocks[columns[chunk]].mT
            grad_values = _clipped(sddmm, plan).to(x.dtype)
        if needed[2]:
            grad_bias = grad_blocks.sum(2).flatten()[: plan.out_features].to(x.dtype, copy=True)
    return grad_x, grad_values, grad_bias


def _spmm(values: Tensor, blocks: Tensor, sources: Tensor, targets: Tensor, features: int) -> Tensor:
    """Add each block of weights times its source block of features to its target. Returns [rows, features]."""
    block, (_, sources_in_block, rows) = values.shape[1], blocks.shape
    sums = blocks.new_zeros(-(-features // block), block, rows)
    for chunk in _chunks(len(values), blocks):
        weights, picked = values[chunk].to(blocks.dtype), blocks[sources[chunk]]
        terms = weights * picked if sources_in_block == 1 else weights @ picked
        # Each of these is the one that adds in a fixed order on its device.
        if sums.is_cpu:
            sums.index_add_(0, targets[chunk], terms)
        else:
            sums.index_put_((targets[chunk],), terms, accumulate=True)
    return sums.flatten(0, 1)[:features].T


def _clipped(values: Tensor, plan: Plan) -> Tensor:
    return Grid(plan.out_features, plan.in_features, plan.block).clip(values, plan.positions)


def _to_blocks(x: Tensor, block: int) -> Tensor:
    """[..., features] as [blocks, block, rows], padded with zeros and at least 32 bits wide."""
    matrix = x.reshape(-1, x.shape[-1]).to(torch.promote_types(x.dtype, torch.float32))
    return F.pad(matrix, (0, -x.shape[-1] % block)).T.contiguous().unflatten(0, (-1, block))


def _like(matrix: Tensor, x: Tensor) -> Tensor:
    """A [rows, features] result with the dtype and leading dimensions of `x`. Autograd wants it not to be a view."""
    shape = (*x.shape[:-1], matrix.shape[1])
    return x.new_empty(shape).copy_(matrix.reshape(shape))


def _chunks(count: int, blocks: Tensor) -> Iterator[slice]:
    size = max(1, _CHUNK_ELEMENTS // max(1, blocks[0].numel()))
    return (slice(start, start + size) for start in range(0, count, size))
