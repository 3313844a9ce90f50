"""`F.linear` for a sparse weight: argument checks, autocast and derivatives of any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.sparse.kernels import ops
from regrow.sparse.kernels.plan import Plan


def sparse_linear(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    """`x @ W.T + bias`, where `values[n]` is the block of W at `plan.positions[n]` and the rest of W is absent."""
    device_type = "cpu" if x.is_cpu else x.device.type  # making a device object takes a microsecond
    if not x.is_meta and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x, values, bias = (
            _autocast(x, dtype),
            _autocast(values, dtype),
            bias if bias is None else _autocast(bias, dtype),
        )
    _check(x, values, bias, plan)
    return _Linear.apply(x, values, bias, plan)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _check(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan) -> None:
    if x.ndim == 0 or x.shape[-1] != plan.in_features:
        raise InputError(
            f"a sparse layer with {plan.in_features} input features got an input of shape {list(x.shape)}; "
            f"its last dimension must be {plan.in_features}"
        )
    for name, tensor, shape in ("values", values, plan.values_shape), ("bias", bias, (plan.out_features,)):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise InputError(
                f"a sparse layer has {name} of shape {list(tensor.shape)}; its pattern needs {list(shape)}"
            )
        if tensor.dtype != x.dtype or tensor.device != x.device:
            raise InputError(
                f"a sparse layer has {name} in {tensor.dtype} on {tensor.device}, but got an input in {x.dtype} on "
                f"{x.device}; convert one of them with .to()"
            )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
        ctx.save_for_backward(x, values)
        ctx.plan = plan
        return ops.forward(x, values, bias, plan.ticket, plan.out_features)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, values = ctx.saved_tensors
        return *_gradients(grad, x, values, ctx.plan, ctx.needs_input_grad[:3]), None


def _gradients(grad: Tensor, x: Tensor, values: Tensor, plan: Plan, needed: Sequence[bool]) -> ops.Gradients:
    if torch.is_grad_enabled():  # create_graph=True
        return _Gradients.apply(grad, x, values, plan, needed)
    return ops.backward(grad, x, values, plan.ticket, needed)


class _Gradients(torch.autograd.Function):
    """The backward pass as a function to differentiate. It is bilinear, so the same two operators serve again."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, x: Tensor, values: Tensor, plan: Plan, needed: Sequence[bool]) -> ops.Gradients:
        ctx.save_for_backward(grad, x, values)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        return ops.backward(grad, x, values, plan.ticket, needed)

    @staticmethod
    def backward(
        ctx: Any, dx: Tensor | None, dvalues: Tensor | None, dbias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        grad, x, values = ctx.saved_tensors
        dx = torch.zeros_like(x) if dx is None else dx
        dvalues = torch.zeros_like(values) if dvalues is None else dvalues
        of_grad = _Linear.apply(dx, values, dbias, ctx.plan) + _Linear.apply(x, dvalues, None, ctx.plan)
        of_x, of_values, _ = _gradients(grad, dx, dvalues, ctx.plan, (True, True, False))
        return of_grad, of_x, of_values, None, None
