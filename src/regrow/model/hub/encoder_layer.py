"""An encoder layer on the native kernels. It can skip padding, which is half of a micro-batch of short texts."""

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from regrow.model.dense import linear
from regrow.model.kernels.attention import attend
from regrow.model.kernels.linear import feed_forward, project
from regrow.model.kernels.native import share_of
from regrow.model.kernels.residual import add_norm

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
    attention_dropout: nn.Dropout
    down_dropout: nn.Dropout
    mix_dropout: nn.Dropout | None = None


_BERT = attrgetter(
    *(f"attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")),
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
    *("attention.self.attention_head_size", "attention.self.dropout", "output.dropout", "attention.output.dropout"),
)
_DISTILBERT = attrgetter(
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.activation", "ffn.lin2", "output_layer_norm"),
    *("attention.attention_head_size", "attention.dropout", "ffn.dropout"),
)


def parts_of(layer: nn.Module) -> Parts:
    return Parts(*(_DISTILBERT if hasattr(layer, "ffn") else _BERT)(layer))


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


def run_encoder_layer(
    parts: Parts, activation: str, hidden: Tensor, visible: Tensor | None, *, skips_padding: bool
) -> Tensor:
    """What the layer gives for `[rows, length, width]`. `visible` broadcasts to `[rows, queries, keys]`.

    With `skips_padding` it marks the tokens, and a place of padding gets a copy of a token's output.
    """
    _, length, width = hidden.shape
    # A classifier reads the first place, even if that is padding.
    if visible is not None and skips_padding and visible[..., 0].all() and not visible.all():
        packing = _pack(visible[:, 0].numpy(), _ROWS if parts.mix.training else 1)
    else:
        packing = _Packing(None, None, None, None, visible)

    x = _gather(hidden.reshape(-1, width), packing.tokens_from_padded)
    projected = project((parts.query, parts.key, parts.value), x)
    shape = -1, length, *([3] if len(projected) == 1 else []), width // parts.head_size, parts.head_size
    heads = (_gather(each, packing.rows_from_tokens).view(shape) for each in projected)
    mixed = attend(*heads, visible=packing.visible, dropout=share_of(parts.attention_dropout))
    mixed = _gather(mixed.view(-1, width), packing.tokens_from_rows)
    _, x = add_norm(x, linear(parts.mix, mixed), parts.mix_dropout, parts.first_norm)
    _, x = add_norm(x, feed_forward(parts.up, activation, parts.down, x), parts.down_dropout, parts.second_norm)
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
    texts, spare = texts.reshape(-1, 1, length), (0, -len(places) % multiple)
    indices = np.pad(np.flatnonzero(real), spare), sources, np.pad(places, spare), real.cumsum() - 1
    return _Packing._make(map(torch.from_numpy, (*indices, texts == texts.swapaxes(1, 2))))


def _gather(tensor: Tensor, index: Tensor | None) -> Tensor:
    return tensor if index is None else tensor.index_select(0, index)
