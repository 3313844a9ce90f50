"""Dense fp32 products on the CPU, through the library that is quicker on this kind of processor.

PyTorch gives them to MKL, which does not use AVX-512 on AMD's processors. There they go through oneDNN, which does.
The choice changes the last bits, so it follows from the processor and the shapes, and never from a timing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from regrow.sparse.kernels.cpu import IS_AMD

HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
PREFERS_ONEDNN = HAS_ONEDNN and IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512"
_LEAST_WORK = 1 << 22  # multiplications: below this, oneDNN's cost for each call outweighs what it gains


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for matrices that need no gradient."""
    return _product(left, right.T) if suits_onednn(left, right) else left @ right


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        PREFERS_ONEDNN
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and len(left) * right.numel() >= _LEAST_WORK
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for a matrix in fp32, on any processor."""
    return _Linear.apply(x, weight, bias)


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
