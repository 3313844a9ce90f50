"""Dropout, the residual sum and the layer norm after it, in one pass over each token."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from regrow.model.kernels.native import Dropout, where
from regrow.sparse.kernels.cpu import as_array, native


def drop(x: Tensor, share: float) -> Tensor:
    """`F.dropout` in training. On a CPU, PyTorch's own would take a third of a sparse BERT's step."""
    return _AddDropped.apply(None, x, Dropout.draw(share))


def add(x: Tensor, branch: Tensor, dropout: nn.Dropout | None) -> Tensor:
    """`x + dropout(branch)`, in the dtype of `x`."""
    branch, drawn = _before_dropout(branch, dropout)
    return _AddDropped.apply(x, branch, drawn) if drawn.share or branch.dtype != x.dtype else x + branch


def add_norm(
    x: Tensor, branch: Tensor | None, dropout: nn.Dropout | None, norm: Any, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`x + dropout(branch)`, or `x` without a branch, and its norm. Backward adds their gradients as it goes.

    The norm is an `nn.LayerNorm`, or an RMS norm like Llama's. Its result has `dtype`, or else that of `x`.
    """
    drawn = Dropout()
    if branch is not None:
        branch, drawn = _before_dropout(branch, dropout)
    centres = isinstance(norm, nn.LayerNorm)
    bias = norm.bias.float() if centres and norm.bias is not None else None
    settings = norm.eps if centres else norm.variance_epsilon, centres
    return _AddNorm.apply(x, branch, norm.weight.float(), bias, settings, drawn, dtype)


def _before_dropout(branch: Tensor, dropout: nn.Dropout | None) -> tuple[Tensor, Dropout]:
    if dropout is None or dropout.training:
        return branch, Dropout.draw(dropout.p if dropout else 0)
    return dropout(branch), Dropout()  # it does nothing, but the check of a chain of blocks listens for it


def _add_dropped(x: Tensor | None, branch: Tensor, dropout: Dropout, dtype: torch.dtype) -> Tensor:
    total = branch.new_empty(branch.shape, dtype=dtype)
    if total.numel():
        native().add_norm(
            as_array(x), as_array(branch), None, None, as_array(total), None, (0, False), dropout, *where()
        )
    return total


class _AddDropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor | None, branch: Tensor, dropout: Dropout) -> Tensor:
        ctx.dropout, ctx.branch_dtype = dropout, branch.dtype
        return _add_dropped(x, branch, dropout, branch.dtype if x is None else x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.needs_input_grad[0] else None, _add_dropped(None, grad, ctx.dropout, ctx.branch_dtype), None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor | None, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        norm, dropout, dtype = settings
        added, normed = None if branch is None else x.new_empty(x.shape), x.new_empty(x.shape, dtype=dtype)
        native().add_norm(*map(as_array, (x, branch, weight, bias, added, normed)), norm, dropout, *where())
        total = x if added is None else added
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.norm, ctx.dropout, ctx.branch_dtype = norm, dropout, x.dtype if branch is None else branch.dtype
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        grad_normed = torch.zeros_like(total) if grad_normed is None else grad_normed
        grad_x, differs = total.new_empty(total.shape), ctx.dropout.share or ctx.branch_dtype != total.dtype
        dropped = total.new_empty(total.shape, dtype=ctx.branch_dtype) if differs else None
        grad_weight, grad_bias = weight.new_empty(weight.shape), weight.new_empty(weight.shape)
        arrays = total, weight, grad_total, grad_normed, grad_x, dropped, grad_weight, grad_bias
        native().add_norm_backward(*map(as_array, arrays), ctx.norm, ctx.dropout, *where())
        grads = grad_x, grad_x if dropped is None else dropped, grad_weight, grad_bias, None, None, None
        return tuple(grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=True))
