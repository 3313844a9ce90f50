"""An encoder layer that spends no work on padding, which is half of a micro-batch of short texts."""

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from regrow.model.dense import linear
from regrow.model.hub.dropout import attend, drop

_ROWS = 16  # to which the tokens are rounded up in training: oneDNN compiles a kernel for each new size


class Parts(NamedTuple):
    """The modules of a layer of BERT's kind. Each of its two halves ends in a residual sum and a norm."""

    query: Any
    key: Any
    value: Any
    mix: Any
    first_norm: Any
    up: Any
    activation: Any
    down: Any
    second_norm: Any
    head_size: int
    attention_dropout: float
    mix_dropout: float
    down_dropout: float


_BERT = attrgetter(
    *(f"attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")),
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
    *("attention.self.attention_head_size", "attention.self.dropout.p", "attention.output.dropout.p"),
    "output.dropout.p",
)
_DISTILBERT = attrgetter(
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.activation", "ffn.lin2", "output_layer_norm"),
    *("attention.attention_head_size", "attention.dropout.p", "ffn.dropout.p"),
)


def parts_of(layer: nn.Module) -> Parts:
    if not hasattr(layer, "ffn"):
        return Parts(*_BERT(layer))
    *most, down_dropout = _DISTILBERT(layer)
    return Parts._make([*most, 0.0, down_dropout])


class _Packing(NamedTuple):
    """Three forms of a micro-batch, and the index that gathers one from another. None keeps the order as it is.

    The linear layers see only the tokens, end to end. Attention sees rows of the micro-batch's length, each with as
    many texts as fit, and `visible` keeps those apart.
    """

    tokens_from_padded: Tensor | None
    rows_from_tokens: Tensor | None
    tokens_from_rows: Tensor | None
    padded_from_tokens: Tensor | None
    visible: Tensor | None


def run_unpadded(layer: nn.Module, hidden: Tensor, real: Tensor | None, *, skips_padding: bool) -> Tensor:
    """What the layer gives for `[rows, length, width]`, of which `real` marks the tokens.

    With `skips_padding`, a place of padding gets a copy of a token's output.
    """
    parts, (_, length, width), training = parts_of(layer), hidden.shape, layer.training
    # A classifier reads the first place, even if that is padding.
    if real is not None and skips_padding and real[:, 0].all() and not real.all():
        packing = _pack(real.numpy(), _ROWS if training else 1)
    else:
        packing = _Packing(None, None, None, None, None if real is None else real[:, None, None])

    x = _gather(hidden.reshape(-1, width), packing.tokens_from_padded)
    projected = (_gather(linear(part, x), packing.rows_from_tokens) for part in (parts.query, parts.key, parts.value))
    heads = (each.view(-1, length, width // parts.head_size, parts.head_size).transpose(1, 2) for each in projected)
    mixed = attend(*heads, dropout_p=parts.attention_dropout * training, attn_mask=packing.visible)
    mixed = _gather(mixed.transpose(1, 2).reshape(-1, width), packing.tokens_from_rows)
    x = parts.first_norm(x + drop(linear(parts.mix, mixed), parts.mix_dropout * training))
    fed = linear(parts.down, parts.activation(linear(parts.up, x)))
    x = parts.second_norm(x + drop(fed, parts.down_dropout * training))
    return _gather(x, packing.padded_from_tokens).view(hidden.shape)


def _pack(real: NDArray[np.bool_], multiple: int) -> _Packing:
    """Each text goes to the first row with room for it, the longest first."""
    counts, length = real.sum(1), real.shape[1]
    used, starts = np.zeros_like(counts), np.zeros_like(counts)
    for text in np.argsort(-counts, kind="stable"):
        row = np.argmax(used + counts[text] <= length)
        starts[text] = row * length + used[row]
        used[row] += counts[text]
    places = (starts[:, None] + real.cumsum(1) - 1)[real]
    sources, texts = np.zeros((2, np.count_nonzero(used) * length), np.int64)
    sources[places], texts[places] = np.arange(len(places)), real.nonzero()[0] + 1
    texts, spare = texts.reshape(-1, 1, 1, length), (0, -len(places) % multiple)
    indices = np.pad(np.flatnonzero(real), spare), sources, np.pad(places, spare), real.cumsum() - 1
    return _Packing._make(map(torch.from_numpy, (*indices, texts == texts.swapaxes(2, 3))))


def _gather(tensor: Tensor, index: Tensor | None) -> Tensor:
    return tensor if index is None else tensor.index_select(0, index)
