"""Self-attention with its mask, dropout and rotary positions in one kernel. Backward needs only the inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor
from torch.autograd.function import once_differentiable
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]
from torch.utils.flop_counter import register_flop_formula

from regrow.model.dense import product_dtype
from regrow.model.kernels.native import Dropout, where
from regrow.sparse.kernels import cpu
from regrow.sparse.kernels.cpu import as_array, native
from regrow.sparse.kernels.ops import define


def attend(
    *inputs: Tensor,
    causal: bool = False,
    visible: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    turns: Tensor | None = None,
    halves: bool = False,
) -> Tensor:
    """`[batch, tokens, heads, features]`, from queries, keys and values of that shape. Keys may have fewer heads.

    Args:
        inputs: Those three, or one tensor of `[batch, tokens, 3, heads, features]`, which then gets one gradient.
        visible: Booleans that broadcast to `[batch, queries, keys]`, with every key. A query that sees none gets zeros.
        turns: `[tokens, features / 2]` complex numbers, which rotate each pair of features of the queries and keys.
        halves: A pair is a feature of each half of a head, as in Llama, and not two neighbours.
    """
    dtype = product_dtype(inputs[0])
    scale = inputs[0].shape[-1] ** -0.5 if scale is None else scale
    if turns is not None:
        turns = torch.view_as_real(turns).mT.contiguous() if halves else torch.view_as_real(turns)
    settings = visible, turns, halves, scale, causal, *Dropout.draw(dropout)
    return _Attention.apply(settings, *(_with_whole_features(each.to(dtype)) for each in inputs))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Sequence[object], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.settings = settings
        return _forward_op(inputs, *settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward_op(ctx.saved_tensors, _with_whole_features(grad), *ctx.settings)


def _with_whole_features(heads: Tensor) -> Tensor:
    return heads if heads.stride(-1) == 1 else heads.contiguous()


def _three(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return inputs[0].unbind(2) if len(inputs) == 1 else inputs


def _run(inputs: Sequence[Tensor], output: Tensor, grads: Sequence[Tensor] | None, *settings: Any) -> None:
    visible, turns, halves, scale, causal, *dropout = settings
    given, wanted = (None if each is None else [*map(to_dlpack, _three(each))] for each in (inputs, grads))
    arrays = given, to_dlpack(output), wanted, as_array(visible), as_array(turns)
    native().attend(*arrays, halves, scale, causal, dropout, cpu.uses_pairs(), *where())


def _empty_output(inputs: Sequence[Tensor], *_: object) -> Tensor:
    return inputs[0].new_empty(_three(inputs)[0].shape)


def _empty_gradients(inputs: Sequence[Tensor], *_: object) -> list[Tensor]:
    return [torch.empty_like(each) for each in inputs]


def _forward(inputs: Sequence[Tensor], *settings: object) -> Tensor:
    _run(inputs, output := _empty_output(inputs), None, *settings)
    return output


def _backward(inputs: Sequence[Tensor], grad: Tensor, *settings: object) -> list[Tensor]:
    _run(inputs, grad, grads := _empty_gradients(inputs), *settings)
    return grads


_SETTINGS = "Tensor? visible, Tensor? turns, bool halves, float scale, bool causal, float share, int seed"
_forward_op = define(f"attention(Tensor[] inputs, {_SETTINGS}) -> Tensor", _forward, _empty_output)
_backward_op = define(
    f"attention_backward(Tensor[] inputs, Tensor grad, {_SETTINGS}) -> Tensor[]", _backward, _empty_gradients
)


def _product_flops(shape: Size) -> int:
    batch, tokens, *_, heads, features = shape
    return 2 * batch * tokens * tokens * heads * features


register_flop_formula(torch.ops.regrow.attention)(lambda inputs, *_, **__: 2 * _product_flops(inputs[0]))
register_flop_formula(torch.ops.regrow.attention_backward)(lambda inputs, *_, **__: 4 * _product_flops(inputs[0]))
