"""Dense linear layers through oneDNN. PyTorch gives those in fp32 to MKL, which has half the speed on AMD's cores."""

import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from regrow.model.blocks import is_hooked

_HAS_ONEDNN = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)` for a matrix on the CPU."""
    plain = type(layer) is nn.Linear and not is_hooked(layer) and x.dtype == layer.weight.dtype == torch.float32
    if not (_HAS_ONEDNN and plain) or torch.is_autocast_enabled("cpu"):
        return layer(x)
    return _Linear.apply(x, layer.weight, layer.bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _product(grad, weight.T) if needed[0] else None,
            _product(grad.T, x.T) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
        )
