"""A sparse layer as a function: argument checks, autocast and derivatives of any order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from regrow.base.errors import InputError
from regrow.sparse.kernels import ops
from regrow.sparse.kernels.plan import Gradients, Plan


class Operators(NamedTuple):
    """The two passes of a layer, with the arguments of those in `ops` and then `geometry`."""

    forward: Callable[..., Tensor]
    backward: Callable[..., Gradients]
    plan: Plan
    geometry: Sequence[object] = ()
    bilinear: bool = True
    """In the input and the values. If not, it has no second derivatives."""


def sparse_linear(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    """`x @ W.T + bias`, where `values[n]` is the block of W at `plan.positions[n]` and the rest of W is absent."""
    if x.ndim == 0 or x.shape[-1] != plan.in_features:
        raise InputError(
            f"a sparse layer with {plan.in_features} input features got an input of shape {list(x.shape)}; "
            f"its last dimension must be {plan.in_features}"
        )
    return apply(x, values, bias, Operators(ops.forward, ops.backward, plan))


def apply(x: Tensor, values: Tensor, bias: Tensor | None, layer: Operators) -> Tensor:
    """The layer's output, for an input of a shape that suits it."""
    device_type = "cpu" if x.is_cpu else x.device.type  # making a device object takes a microsecond
    if not x.is_meta and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x, values = _autocast(x, dtype), _autocast(values, dtype)
        bias = bias if bias is None else _autocast(bias, dtype)
    _check("values", values, layer.plan.values_shape, x)
    if bias is not None:
        _check("bias", bias, (layer.plan.out_features,), x)
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return _Forward.apply(x, values, bias, layer)
    return _forward(x, values, bias, layer)  # a Function takes longer than one row of a small layer


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _check(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor.shape != shape:
        raise InputError(f"a sparse layer has {name} of shape {list(tensor.shape)}; its pattern needs {list(shape)}")
    if tensor.dtype != x.dtype or not ((tensor.is_cpu and x.is_cpu) or tensor.device == x.device):
        raise InputError(
            f"a sparse layer has {name} in {tensor.dtype} on {tensor.device}, but got an input in {x.dtype} on "
            f"{x.device}; convert one of them with .to()"
        )


def _forward(x: Tensor, values: Tensor, bias: Tensor | None, layer: Operators) -> Tensor:
    return layer.forward(x, values, bias, layer.plan.pattern_id, layer.plan.out_features, *layer.geometry)


def _backward(grad: Tensor, x: Tensor, values: Tensor, layer: Operators, needed: Sequence[bool]) -> Gradients:
    if torch.is_grad_enabled():  # create_graph=True
        if not layer.bilinear:
            raise RuntimeError("a fused feed-forward block has no second derivatives")
        return _Backward.apply(grad, x, values, layer, needed)
    return layer.backward(grad, x, values, layer.plan.pattern_id, needed, *layer.geometry)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, bias: Tensor | None, layer: Operators) -> Tensor:
        ctx.save_for_backward(x, values)
        ctx.layer = layer
        return _forward(x, values, bias, layer)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, values = ctx.saved_tensors
        return *_backward(grad, x, values, ctx.layer, ctx.needs_input_grad[:3]), None


class _Backward(torch.autograd.Function):
    """The backward pass as a function to differentiate. It is bilinear, so the same two operators serve again."""

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, x: Tensor, values: Tensor, layer: Operators, needed: Sequence[bool]
    ) -> Gradients:
        ctx.save_for_backward(grad, x, values)
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        return _backward(grad, x, values, layer, needed)

    @staticmethod
    def backward(
        ctx: Any, dx: Tensor | None, dvalues: Tensor | None, dbias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        grad, x, values = ctx.saved_tensors
        dx = torch.zeros_like(x) if dx is None else dx
        dvalues = torch.zeros_like(values) if dvalues is None else dvalues
        of_grad = _Forward.apply(dx, values, dbias, ctx.layer) + _Forward.apply(x, dvalues, None, ctx.layer)
        of_x, of_values, _ = _backward(grad, dx, dvalues, ctx.layer, (True, True, False))
        return of_grad, of_x, of_values, None, None
