"""The back end on the C++ kernels: which variant runs, and handing tensors to it."""

import logging
import os
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from regrow.base.errors import InputError
from regrow.base.serialization import standard_format
from regrow.sparse.kernels.plan import Gradients, Plan, empty_gradients

DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
IS_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))  # only AMD's processors have this extension

stand_in: ContextVar[object] = ContextVar("stand_in", default=None)
"""What `native` gives in place of the kernels, for a pass that must compute nothing."""

try:
    import regrow.sparse.kernels._native as _native
except ModuleNotFoundError:  # installed without a C++ compiler
    VARIANTS = []
else:
    VARIANTS = _native.variants()  # those that this processor can run, fastest first


@cache
def variant() -> str | None:
    """The variant in use, or None if everything runs on the reference back end."""
    choices = [*VARIANTS, "reference"]
    name = os.environ.get("REGROW_KERNELS") or choices[0]
    if name not in choices:
        raise InputError(
            f"REGROW_KERNELS is {name!r}, but this processor and installation can run only {', '.join(choices)}; "
            "name one of those, or unset it to get the fastest"
        )
    if name == "reference":
        return None
    if not _native.share_openmp_of(torch._C.__file__):
        logging.getLogger("regrow").warning("This PyTorch does not use OpenMP, so sparse layers run on one thread.")
    return name


def uses_pairs() -> bool:
    """Whether bf16 layers run on the dot product of pairs. It has twice the rate of fp32 on AMD, and half on Intel."""
    return variant() == "avx512" and IS_AMD and _native.has_pairs("avx512")


def is_usable() -> bool:
    """Whether the kernels are there, and no graph is being traced, which could not hold them."""
    return not (torch.compiler.is_compiling() or torch._C._is_tracing()) and variant() is not None


def native() -> Any:
    return stand_in.get() or _native


def is_few(rows: int) -> bool:
    """Whether layers are quicker apart on so many rows at any density, since they then pack no weights."""
    return rows <= _native.FEW_ROWS


def takes(dtype: torch.dtype) -> bool:
    return dtype in DTYPES and variant() is not None


def equal(a: Tensor, b: Tensor) -> bool:
    """`torch.equal` for integers, at the speed of memory. A layer asks this of its pattern at every call."""
    if not VARIANTS or a.dtype != b.dtype or a.shape != b.shape:
        return torch.equal(a, b)
    return _native.same_bytes(as_array(a), as_array(b), torch.get_num_threads())


def forward(
    x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan, part: "_native.FeedForward | None" = None
) -> Tensor:
    *batch, _ = x.shape
    y = x.new_empty(*batch, plan.out_features)
    arrays = as_array(x), as_array(values), as_array(bias), as_array(y)
    _layer(plan).forward(*arrays, torch.get_num_threads(), None, part)
    return y


def backward(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    plan: Plan,
    needed: Sequence[bool],
    part: "_native.FeedForward | None" = None,
) -> Gradients:
    gradients = empty_gradients(x, values, plan.out_features, needed)
    grad_x, grad_values, grad_bias = map(as_array, gradients)
    arrays = as_array(grad), as_array(x), as_array(values), grad_x, grad_values, grad_bias
    _layer(plan).backward(*arrays, torch.get_num_threads(), None, part)
    return gradients


@cache
def part_of_block(activation: str, gated: bool) -> "_native.FeedForward":
    """Marks a layer as the second of a feed-forward block, or as the first if the activation is "none"."""
    return _native.FeedForward(_native.Activation[activation], gated)


class Axis(NamedTuple):
    """A convolution along one axis. `padding` is that before the input; the output's size settles that after it."""

    input: int
    output: int
    kernel: int
    stride: int
    dilation: int
    padding: int


def convolve(x: Tensor, values: Tensor, bias: Tensor | None, y: Tensor, plan: Plan, axes: tuple[Axis, Axis]) -> None:
    """Fill `y`, which is in the standard format of `x`."""
    last = standard_format(x) == torch.channels_last
    arrays = _images(x, last), as_array(values), as_array(bias), _images(y, last)
    _layer(plan).forward(*arrays, torch.get_num_threads(), _native.Convolution(len(x), x.shape[1], *axes, last))


def convolve_backward(
    grad: Tensor, x: Tensor, values: Tensor, gradients: Gradients, plan: Plan, axes: tuple[Axis, Axis]
) -> None:
    """Fill those of the `gradients` that are there. That of `x` is in its standard format."""
    last = standard_format(x) == torch.channels_last
    given = _images(grad, last), _images(x, last), as_array(values)
    wanted = _images(gradients[0], last), as_array(gradients[1]), as_array(gradients[2])
    _layer(plan).backward(
        *given, *wanted, torch.get_num_threads(), _native.Convolution(len(x), x.shape[1], *axes, last)
    )


def _layer(plan: Plan) -> "_native.Layer":
    name = variant()
    assert name is not None
    if name not in plan.forms:
        sizes = plan.out_features, plan.in_features, plan.values_shape[1:]
        plan.forms[name] = _native.Layer(as_array(plan.positions), *sizes, name, uses_pairs())
    return plan.forms[name]


def as_array(tensor: Tensor | None) -> object:
    return None if tensor is None else to_dlpack(tensor.contiguous())


def _images(batch: Tensor | None, channels_last: bool) -> object:
    return as_array(batch.permute(0, 2, 3, 1) if channels_last and batch is not None else batch)
