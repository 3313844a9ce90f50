"""The layers of transformers' decoders on the native kernels: GPT-2's, and those of Llama's kind."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regrow.model.dense import linear, product_dtype
from regrow.model.kernels.activation import kind_of
from regrow.model.kernels.attention import attend
from regrow.model.kernels.linear import feed_forward, project
from regrow.model.kernels.native import share_of
from regrow.model.kernels.pre_norm import PreNorm
from regrow.model.kernels.residual import add, add_norm

_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")


def fused_forward(layer: Any) -> Callable[..., Tensor] | None:
    """A function of the layer and its arguments that gives its output, if the kernels know its family."""
    family = type(layer).__module__.removeprefix("transformers.models.").partition(".modeling_")[0]
    if family == "gpt2" and hasattr(layer.attn, "scaling") and (activation := kind_of(layer.mlp.act)):
        return partial(_gpt2, activation)
    if family in _LIKE_LLAMA and layer.self_attn.attention_dropout < 1 and (activation := kind_of(layer.mlp.act_fn)):
        return partial(_llama, activation)
    return None


def _gpt2(activation: str, layer: Any, states: Tensor) -> Tensor:
    attention, mlp = layer.attn, layer.mlp
    first = layer.ln_1, attention.c_attn, attention.c_proj, attention.resid_dropout
    fused = PreNorm(*first, layer.ln_2, mlp.c_fc, mlp.c_proj, mlp.dropout, attention.num_heads, activation)
    return fused(states, dropout=share_of(attention.attn_dropout), scale=attention.scaling)


def _llama(activation: str, layer: Any, states: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
    attention, mlp, size = layer.self_attn, layer.mlp, layer.self_attn.head_dim
    x, normed = add_norm(states.flatten(0, 1), None, None, layer.input_layernorm, product_dtype(states))
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    projected = project(projections, normed)
    if len(projected) == 1:
        projected = [*projected[0].split([each.out_features for each in projections], 1)]
    queries, keys, values = (each.view(*states.shape[:2], -1, size) for each in projected)
    if hasattr(attention, "q_norm"):
        _, queries = add_norm(queries, None, None, attention.q_norm)
        _, keys = add_norm(keys, None, None, attention.k_norm)
    turns = torch.complex(*(each[0, :, : size // 2].float() for each in position_embeddings))
    dropout = attention.attention_dropout if attention.training else 0.0
    mixed = attend(
        queries, keys, values, causal=True, dropout=dropout, scale=attention.scaling, turns=turns, halves=True
    )
    mixed = linear(attention.o_proj, mixed.view(len(x), -1))
    x, normed = add_norm(x, mixed, None, layer.post_attention_layernorm, normed.dtype)
    return add(x, feed_forward(mlp.up_proj, activation, mlp.down_proj, normed, mlp.gate_proj), None).view(states.shape)
