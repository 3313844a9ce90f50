"""Two sparse layers with an activation between them, on the CPU.

The hidden tensor has its usual shape, but holds its numbers in the kernels' packed order, and before the activation.
So neither it nor its gradient is ever transposed, and the activated values take no memory.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from regrow.sparse.kernels import cpu, ops
from regrow.sparse.kernels.autograd import Operators, apply
from regrow.sparse.kernels.plan import Gradients, Plan, plan_of

FEW_ROWS = 4
"""Up to so many, the layers are quicker apart, where they pack nothing."""

Layer = tuple[Tensor, Tensor | None, Plan]  # its values, bias and plan


def sparse_feed_forward(x: Tensor, activation: str, up: Layer, down: Layer) -> Tensor:
    for (values, bias, plan), before in ((up, "none"), (down, activation)):
        x = apply(x, values, bias, Operators(_forward_op, _backward_op, plan, (before,), bilinear=False))
    return x


def _forward(x: Tensor, values: Tensor, bias: Tensor | None, pattern_id: Tensor, _: int, activation: str) -> Tensor:
    return cpu.forward(x, values, bias, plan_of(pattern_id), activation)


def _backward(
    grad: Tensor, x: Tensor, values: Tensor, pattern_id: Tensor, needed: Sequence[bool], activation: str
) -> Gradients:
    return cpu.backward(grad, x, values, plan_of(pattern_id), needed, activation)


_forward_op = ops.define(
    f"sparse_feed_forward({ops.FORWARD_ARGUMENTS}, str activation) -> Tensor", _forward, ops.forward_shape
)
_backward_op = ops.define(
    f"sparse_feed_forward_backward({ops.BACKWARD_ARGUMENTS}, str activation) -> (Tensor?, Tensor?, Tensor?)",
    _backward,
    ops.backward_shapes,
)
register_flop_formula(torch.ops.regrow.sparse_feed_forward)(ops.forward_flops)
register_flop_formula(torch.ops.regrow.sparse_feed_forward_backward)(ops.backward_flops)
