"""`F.conv2d` for a sparse weight, as PyTorch operators with autocast and derivatives of any order.

The plan is that of a matrix `[out_channels, taps * padded]`, where `padded` is the input channels rounded up to whole
blocks. Column `(row * kernel_width + column) * padded + channel` holds that tap's weights for that channel.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Size, Tensor
from torch.utils.flop_counter import register_flop_formula

from regrow.base.errors import InputError
from regrow.base.serialization import standard_format
from regrow.sparse.kernels import cpu, gpu, ops
from regrow.sparse.kernels.autograd import Operators, apply
from regrow.sparse.kernels.plan import Gradients, Plan, empty_gradients, plan_of
from regrow.sparse.pattern import Grid
from regrow.sparse.selection import all_finite

_MOST_EXPANDED = 2**24  # entries; on the CPU, a larger layer never holds anything of its dense size


class Geometry(NamedTuple):
    """How a kernel slides over an image. Pairs are (height, width), and `padding` is (left, right, top, bottom)."""

    in_channels: int
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def reach(self) -> list[int]:
        """The pixels from the kernel's first tap to its last."""
        return [gap * (size - 1) + 1 for gap, size in zip(self.dilation, self.kernel, strict=True)]

    @property
    def window(self) -> tuple[int, ...]:
        left, _, top, _ = self.padding
        return *self.kernel, *self.stride, top, left, *self.dilation

    def output_size(self, height: int, width: int) -> list[int]:
        left, right, top, bottom = self.padding
        padded = top + height + bottom, left + width + right
        return [(size - reach) // step + 1 for size, reach, step in zip(padded, self.reach, self.stride, strict=True)]


def sparse_conv2d(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan, geometry: Geometry) -> Tensor:
    """The convolution of a batch of images. The result and the input's gradient are channels-last if `x` is."""
    if x.ndim != 4 or x.shape[1] != geometry.in_channels:
        raise InputError(
            f"a sparse convolution got an input of shape {list(x.shape)}; "
            f"it needs [batch, {geometry.in_channels}, height, width]"
        )
    if min(*x.shape[2:], *geometry.output_size(*x.shape[2:])) < 1:
        raise InputError(
            f"a sparse convolution whose kernel spans {geometry.reach} got images of {list(x.shape[2:])}; "
            "give larger ones, or more padding"
        )
    return apply(x, values, bias, Operators(forward, backward, plan, geometry))


def _forward(
    x: Tensor, values: Tensor, bias: Tensor | None, pattern_id: Tensor, out_channels: int, *sizes: Any
) -> Tensor:
    plan, geometry = plan_of(pattern_id), Geometry(*sizes)
    if not _on_vector_kernels(x, plan, geometry):
        return _expanded_forward(x, values, bias, plan, geometry)
    y = _forward_shape(x, values, bias, pattern_id, out_channels, *sizes)
    cpu.convolve(x, values, bias, y, plan, _axes(x, y, geometry))
    return y


def _backward(
    grad: Tensor, x: Tensor, values: Tensor, pattern_id: Tensor, needed: Sequence[bool], *sizes: Any
) -> Gradients:
    plan, geometry = plan_of(pattern_id), Geometry(*sizes)
    if not _on_vector_kernels(x, plan, geometry):
        return _expanded_backward(grad, x, values, plan, geometry, needed)
    gradients = _backward_shapes(grad, x, values, pattern_id, needed)
    cpu.convolve_backward(grad, x, values, gradients, plan, _axes(x, grad, geometry))
    return gradients


def _on_vector_kernels(x: Tensor, plan: Plan, geometry: Geometry) -> bool:
    # Few processors have the 16-bit arithmetic that the dense convolution needs to be fast.
    return x.is_cpu and cpu.takes(x.dtype) and not (x.dtype == torch.float32 and _dense_is_faster(plan, geometry))


def _dense_is_faster(plan: Plan, geometry: Geometry) -> bool:
    """By the cost of one output pixel, in dense multiplications: its weights, and packing its window."""
    entries = plan.out_features * geometry.in_channels * math.prod(geometry.kernel)
    weights = math.prod(plan.values_shape) * (1.5 if plan.block == 1 else 1)
    return entries <= _MOST_EXPANDED and entries < weights + 4 * plan.in_features + 24 * plan.out_features


def _axes(x: Tensor, y: Tensor, geometry: Geometry) -> tuple[cpu.Axis, cpu.Axis]:
    left, _, top, _ = geometry.padding
    sizes = x.shape[2:], y.shape[2:], geometry.kernel, geometry.stride, geometry.dilation, (top, left)
    down, across = map(cpu.Axis, *sizes)
    return down, across


def _forward_shape(
    x: Tensor, values: Tensor, bias: Tensor | None, pattern_id: Tensor, out_channels: int, *sizes: Any
) -> Tensor:
    return _empty_like(x, (x.shape[0], out_channels, *Geometry(*sizes).output_size(*x.shape[2:])))


def _backward_shapes(
    grad: Tensor, x: Tensor, values: Tensor, pattern_id: Tensor, needed: Sequence[bool], *sizes: Any
) -> Gradients:
    _, grad_values, grad_bias = empty_gradients(x, values, grad.shape[1], (False, *needed[1:]))
    return _empty_like(x, x.shape) if needed[0] else None, grad_values, grad_bias


def _empty_like(x: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=standard_format(x))


_GEOMETRY = "int in_channels, int[2] kernel, int[2] stride, int[4] padding, int[2] dilation"
forward = ops.define(
    f"sparse_conv2d(Tensor x, Tensor values, Tensor? bias, Tensor pattern_id, int out_channels, {_GEOMETRY}) -> Tensor",
    _forward,
    _forward_shape,
)
backward = ops.define(
    f"sparse_conv2d_backward(Tensor grad, Tensor x, Tensor values, Tensor pattern_id, bool[3] needed, {_GEOMETRY})"
    " -> (Tensor?, Tensor?, Tensor?)",
    _backward,
    _backward_shapes,
)


@register_flop_formula(torch.ops.regrow.sparse_conv2d)
def _forward_flops(x: Size, values: Size, *_: object, out_shape: Size, **__: object) -> int:
    return 2 * out_shape[0] * math.prod(out_shape[2:]) * math.prod(values)


@register_flop_formula(torch.ops.regrow.sparse_conv2d_backward)
def _backward_flops(
    grad: Size, x: Size, values: Size, pattern_id: Size, needed: Sequence[bool], *_: object, **__: object
) -> int:
    return 2 * grad[0] * math.prod(grad[2:]) * math.prod(values) * (needed[0] + needed[1])


def _expanded_forward(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan, geometry: Geometry) -> Tensor:
    """For any device and dtype: the dense convolution, on a weight that lives only during the call.

    Its zeros would carry an infinity or NaN to outputs that it has no connection to. Triton computes those again
    without the host having to look, and elsewhere such an input takes a slower way.
    """
    on_triton = gpu.takes(x)
    if not on_triton and x.numel() and not all_finite(x):
        return _unfolded_forward(x, values, bias, plan, geometry)
    weight = _grid(plan, geometry).to_dense(values, plan.positions)
    images, padding = _evenly_padded(x, geometry)
    with torch.autocast(x.device.type, enabled=False):
        y = F.conv2d(images, weight, bias, geometry.stride, padding, geometry.dilation)
    y = y.contiguous(memory_format=standard_format(x))
    if on_triton:
        gpu.repair_convolution(x, values, bias, y, plan, geometry.window, transposed=False)
    return y


def _expanded_backward(
    grad: Tensor, x: Tensor, values: Tensor, plan: Plan, geometry: Geometry, needed: Sequence[bool]
) -> Gradients:
    grid = _grid(plan, geometry)
    weight = grid.to_dense(values, plan.positions)
    images, padding = _evenly_padded(x, geometry)
    grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
        grad, images, weight, [plan.out_features], geometry.stride, padding, geometry.dilation, False, [0, 0], 1, needed
    )
    if needed[0]:
        grad_x = grad_x[..., : x.shape[2], : x.shape[3]].contiguous(memory_format=standard_format(x))
        if gpu.takes(x):
            gpu.repair_convolution(grad, values, None, grad_x, plan, geometry.window, transposed=True)
        elif grad_x.numel() and not all_finite(grad_x):
            _unfolded_backward(grad, values, grad_x, plan, geometry)
    return (
        grad_x if needed[0] else None,
        grid.take(grad_weight, plan.positions) if needed[1] else None,
        grad_bias if needed[2] else None,
    )


def _unfolded_forward(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan, geometry: Geometry) -> Tensor:
    """The convolution as a sparse linear layer on each image's windows."""
    values = _grid(plan, geometry).clip(values, plan.positions)
    y = _forward_shape(x, values, bias, plan.pattern_id, plan.out_features, *geometry)
    for image, output in zip(x, y, strict=True):
        padded = F.pad(image, (*geometry.padding, 0, -geometry.in_channels % plan.block_inputs))
        windows = F.unfold(padded, tuple(geometry.kernel), tuple(geometry.dilation), 0, tuple(geometry.stride))
        rows = windows.unflatten(0, (len(padded), -1)).permute(2, 1, 0).flatten(1)
        output.copy_(ops.forward(rows, values, bias, plan.pattern_id, plan.out_features).T.reshape(output.shape))
    return y


def _unfolded_backward(grad: Tensor, values: Tensor, grad_x: Tensor, plan: Plan, geometry: Geometry) -> None:
    """Write the input's gradient of `_unfolded_forward`."""
    left, right, top, bottom = geometry.padding
    channels, height, width = grad_x.shape[1:]
    window = tuple(geometry.kernel), tuple(geometry.dilation), 0, tuple(geometry.stride)
    unread = grad.new_zeros(math.prod(grad.shape[2:]), plan.in_features)
    for of_output, of_image in zip(grad, grad_x, strict=True):
        rows, _, _ = ops.backward(of_output.flatten(1).T, unread, values, plan.pattern_id, (True, False, False))
        windows = rows.unflatten(1, (math.prod(geometry.kernel), -1)).permute(2, 1, 0).flatten(0, 1)
        padded = F.fold(windows, (top + height + bottom, left + width + right), *window)
        of_image.copy_(padded[:channels, top : top + height, left : left + width])


def _grid(plan: Plan, geometry: Geometry) -> Grid:
    return Grid(plan.out_features, geometry.in_channels, plan.block, tuple(geometry.kernel))


def _evenly_padded(x: Tensor, geometry: Geometry) -> tuple[Tensor, list[int]]:
    """`x` with the padding that its far sides have over its near ones, and the padding that is left for both."""
    left, right, top, bottom = geometry.padding
    return x if (left, top) == (right, bottom) else F.pad(x, (0, right - left, 0, bottom - top)), [top, left]
