"""The activation functions that have kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from regrow.model.kernels.native import where
from regrow.sparse.kernels.cpu import as_array, native

_KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def kind_of(activation: Callable[[Tensor], Tensor]) -> str | None:
    """Its kernel's name, if it has one. Its values tell, since transformers has several classes for each."""
    if isinstance(activation, nn.Module) and activation.state_dict():
        return None
    x = torch.linspace(-20, 20, 161, dtype=torch.float32, device="cpu")
    y = activation(x.clone())
    return next((name for name, known in _KINDS.items() if torch.allclose(y, known(x), atol=1e-5)), None)


def activate(x: Tensor, kind: str) -> Tensor:
    return _Activation.apply(x, kind)


def _run(kind: str, x: Tensor, grad: Tensor | None) -> Tensor:
    result = x.new_empty(x.shape)
    native().activate(native().Activation[kind], *map(as_array, (x, grad, result)), *where())
    return result


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kind = kind
        return _run(kind, x, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _run(ctx.kind, ctx.saved_tensors[0], grad), None
