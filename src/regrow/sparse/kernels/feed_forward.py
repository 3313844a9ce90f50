"""Two sparse layers with an activation between them, on the CPU.

The hidden tensor has its usual shape, but holds its numbers in the kernels' packed order, and before the activation.
So neither it nor its gradient is ever transposed, and the activated values take no memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from regrow.sparse.kernels import cpu, ops
from regrow.sparse.kernels.autograd import Operators, apply
from regrow.sparse.kernels.plan import Gradients, Plan, plan_of

Layer = tuple[Tensor, Tensor | None, Plan]  # its values, bias and plan


def sparse_feed_forward(x: Tensor, activation: str, up: Layer, down: Layer, *, gated: bool = False) -> Tensor:
    """If `gated`, `up` has twice the features: the first half is activated, and multiplied by the second."""
    for (values, bias, plan), part in ((up, ("none", False)), (down, (activation, gated))):
        x = apply(x, values, bias, Operators(_forward_op, _backward_op, plan, part, bilinear=False))
    return x


def _forward(x: Tensor, values: Tensor, bias: Tensor | None, pattern_id: Tensor, _: int, *part: Any) -> Tensor:
    return cpu.forward(x, values, bias, plan_of(pattern_id), cpu.part_of_block(*part))


def _backward(
    grad: Tensor, x: Tensor, values: Tensor, pattern_id: Tensor, needed: Sequence[bool], *part: Any
) -> Gradients:
    return cpu.backward(grad, x, values, plan_of(pattern_id), needed, cpu.part_of_block(*part))


_PART = "str activation, bool gated"
_forward_op = ops.define(
    f"sparse_feed_forward({ops.FORWARD_ARGUMENTS}, {_PART}) -> Tensor", _forward, ops.forward_shape
)
_backward_op = ops.define(
    f"sparse_feed_forward_backward({ops.BACKWARD_ARGUMENTS}, {_PART}) -> (Tensor?, Tensor?, Tensor?)",
    _backward,
    ops.backward_shapes,
)
register_flop_formula(torch.ops.regrow.sparse_feed_forward)(ops.forward_flops)
register_flop_formula(torch.ops.regrow.sparse_feed_forward_backward)(ops.backward_flops)
