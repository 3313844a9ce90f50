"""Linear layers that work together: projections of one input, and the two of a feed-forward block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regrow.model.dense import linear
from regrow.model.kernels.activation import activate
from regrow.sparse.kernels import cpu, sparse_linear
from regrow.sparse.kernels.feed_forward import Layer, sparse_feed_forward
from regrow.sparse.kernels.plan import joined
from regrow.sparse.linear import SparseLinear


def project(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """The layers' outputs for a matrix. Sparse ones run as one layer where they can, with one output side by side."""
    return [sparse_linear(x, *whole)] if (whole := _as_one(*layers)) else [linear(layer, x) for layer in layers]


def feed_forward(up: Any, kind: str, down: Any, x: Tensor, gate: Any = None) -> Tensor:
    """`down(activation(up(x)))` for a matrix, or else `down(activation(gate(x)) * up(x))`."""
    first = (up,) if gate is None else (gate, up)
    if not cpu.is_few(len(x)) and (second := _as_one(down)) and (whole := _as_one(*first)):
        return sparse_feed_forward(x, kind, whole, second, gated=gate is not None)
    hidden = activate(linear(first[0], x), kind)
    return linear(down, hidden if gate is None else hidden * linear(up, x))


def _as_one(*layers: Any) -> Layer | None:
    """One sparse layer with all their outputs, if they can be joined."""
    if not all(map(_is_plain_sparse, layers)) or len({layer.bias is None for layer in layers}) > 1:
        return None
    if len(layers) == 1:
        return layers[0].values, layers[0].bias, layers[0]._plan()
    if (plan := joined([layer._plan() for layer in layers])) is None:
        return None
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return torch.cat([layer.values for layer in layers]), bias, plan


def _is_plain_sparse(layer: nn.Module) -> bool:
    """In a step that ends in a regrowth, a layer records its own input and gradient."""
    return type(layer) is SparseLinear and layer._recorder is None and not layer._sharded
