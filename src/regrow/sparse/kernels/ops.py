"""The kernels as PyTorch operators, which is how the compiler, the profiler and the FLOP counter see them."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from regrow.sparse.kernels import cpu, gpu, reference
from regrow.sparse.kernels.plan import Gradients, empty_gradients, plan_of

# torch.library.custom_op would be shorter, but its wrappers cost more than the arithmetic of a small layer.
_library = torch.library.Library("regrow", "DEF")


def define(schema: str, compute: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """A new operator for every device. `shapes` gives its empty results, for the compiler."""
    # A CUDA graph would go on replaying the indices of the pattern that it captured, which a regrowth frees.
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"regrow::{name}", shapes, lib=_library)
    return getattr(torch.ops.regrow, name).default


def backend_name(dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> str:
    """The kernels that such tensors run on: "avx512", "avx2", "portable", "triton" or "reference"."""
    kind = torch.device(device).type
    backend = _backend(dtype, on_cpu=kind == "cpu", on_cuda=kind == "cuda")
    return "triton" if backend is gpu else (backend is cpu and cpu.variant()) or "reference"


def _backend(dtype: torch.dtype, on_cpu: bool, on_cuda: bool) -> ModuleType:
    if on_cpu and cpu.takes(dtype):
        return cpu
    return gpu if on_cuda and dtype in gpu.DTYPES and gpu.available() else reference


def _forward(x: Tensor, values: Tensor, bias: Tensor | None, pattern_id: Tensor, out_features: int) -> Tensor:
    return _backend(x.dtype, x.is_cpu, x.is_cuda).forward(x, values, bias, plan_of(pattern_id))


def _backward(grad: Tensor, x: Tensor, values: Tensor, pattern_id: Tensor, needed: Sequence[bool]) -> Gradients:
    return _backend(x.dtype, x.is_cpu, x.is_cuda).backward(grad, x, values, plan_of(pattern_id), needed)


def forward_shape(x: Tensor, values: Tensor, bias: Tensor | None, pattern_id: Tensor, out: int, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], out)


def backward_shapes(
    grad: Tensor, x: Tensor, values: Tensor, pattern_id: Tensor, needed: Sequence[bool], *_: object
) -> Gradients:
    return empty_gradients(x, values, grad.shape[-1], needed)


def forward_flops(x: Size, values: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(x[:-1]) * math.prod(values)


def backward_flops(
    grad: Size, x: Size, values: Size, pattern_id: Size, needed: Sequence[bool], *_: object, **__: object
) -> int:
    return forward_flops(x, values) * (needed[0] + needed[1])


FORWARD_ARGUMENTS = "Tensor x, Tensor values, Tensor? bias, Tensor pattern_id, int out_features"
BACKWARD_ARGUMENTS = "Tensor grad, Tensor x, Tensor values, Tensor pattern_id, bool[3] needed"
forward = define(f"sparse_linear({FORWARD_ARGUMENTS}) -> Tensor", _forward, forward_shape)
backward = define(
    f"sparse_linear_backward({BACKWARD_ARGUMENTS}) -> (Tensor?, Tensor?, Tensor?)", _backward, backward_shapes
)
register_flop_formula(torch.ops.regrow.sparse_linear)(forward_flops)
register_flop_formula(torch.ops.regrow.sparse_linear_backward)(backward_flops)
