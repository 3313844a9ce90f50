"""The kinds of transformers model that have a fused form: where their parts are, and what surrounds their layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from regrow.model.hub.encoder_layer import parts_of

Inputs = Mapping[str, Any]


class Parts(NamedTuple):
    """The modules of one layer. The outputs of the `projections` in a row are the queries, keys and values."""

    projections: Sequence[Any]
    mix: Any
    gate: Any
    up: Any
    activation: Any
    down: Any
    norms: Sequence[Any]
    head_size: int
    scale: float


@dataclass(frozen=True)
class Family:
    """`embed(model, inputs)` is the first layer's input, and `finish(model, hidden)` the fields of the output.

    `takes` names the inputs that the fused form knows, the one that is needed first. A decoder's `embed` always gets
    `position_ids`.
    """

    layers: Callable[[Any], Sequence[Any]]
    parts: Callable[[Any], Parts]
    takes: tuple[str, ...]
    embed: Callable[[Any, Inputs], Tensor]
    finish: Callable[[Any, Tensor], dict[str, Any]]
    norms_first: bool = True
    decodes: bool = False


def _encoder_parts(layer: Any) -> Parts:
    p = parts_of(layer)
    norms, scale = (p.first_norm, p.second_norm), p.head_size**-0.5
    return Parts((p.query, p.key, p.value), p.mix, None, p.up, p.activation, p.down, norms, p.head_size, scale)


def _vit_parts(layer: Any) -> Parts:
    a, m, norms = layer.attention, layer.mlp, (layer.layernorm_before, layer.layernorm_after)
    projections = a.q_proj, a.k_proj, a.v_proj
    return Parts(projections, a.o_proj, None, m.fc1, m.activation_fn, m.fc2, norms, a.head_dim, a.scaling)


def _gpt2_parts(layer: Any) -> Parts:
    a, m = layer.attn, layer.mlp
    return Parts((a.c_attn,), a.c_proj, None, m.c_fc, m.act, m.c_proj, (layer.ln_1, layer.ln_2), a.head_dim, a.scaling)


def _llama_parts(layer: Any) -> Parts:
    a, m, norms = layer.self_attn, layer.mlp, (layer.input_layernorm, layer.post_attention_layernorm)
    projections = a.q_proj, a.k_proj, a.v_proj
    return Parts(projections, a.o_proj, m.gate_proj, m.up_proj, m.act_fn, m.down_proj, norms, a.head_dim, a.scaling)


def _pooled(model: Any, hidden: Tensor) -> dict[str, Any]:
    return {"last_hidden_state": hidden, "pooler_output": None if model.pooler is None else model.pooler(hidden)}


_TEXT = ("input_ids", "attention_mask")
_BERT = Family(
    attrgetter("encoder.layer"),
    _encoder_parts,
    (*_TEXT, "token_type_ids"),
    lambda model, inputs: model.embeddings(input_ids=inputs["input_ids"], token_type_ids=inputs.get("token_type_ids")),
    _pooled,
    norms_first=False,
)
_LLAMA = Family(
    attrgetter("layers"),
    _llama_parts,
    (*_TEXT, "position_ids"),
    lambda model, inputs: model.embed_tokens(inputs["input_ids"]),
    lambda model, hidden: {"last_hidden_state": model.norm(hidden)},
    decodes=True,
)

FAMILIES = {
    "BertModel": _BERT,
    "RobertaModel": _BERT,
    "XLMRobertaModel": _BERT,
    "DistilBertModel": Family(
        attrgetter("transformer.layer"),
        _encoder_parts,
        _TEXT,
        lambda model, inputs: model.embeddings(inputs["input_ids"]),
        lambda model, hidden: {"last_hidden_state": hidden},
        norms_first=False,
    ),
    "ViTModel": Family(
        attrgetter("layers"),
        _vit_parts,
        ("pixel_values",),
        lambda model, inputs: model.embeddings(inputs["pixel_values"].float()),
        lambda model, hidden: _pooled(model, model.layernorm(hidden)),
    ),
    "GPT2Model": Family(
        attrgetter("h"),
        _gpt2_parts,
        (*_TEXT, "position_ids"),
        lambda model, inputs: model.wte(inputs["input_ids"]) + model.wpe(inputs["position_ids"]),
        lambda model, hidden: {"last_hidden_state": model.ln_f(hidden)},
        decodes=True,
    ),
    "LlamaModel": _LLAMA,
    "MistralModel": _LLAMA,
    "Qwen2Model": _LLAMA,
}
"""By the name of the class in transformers."""
