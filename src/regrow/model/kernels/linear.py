"""Linear layers that work together: projections of one input, and the two of a feed-forward block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regrow.model.dense import linear
from regrow.model.kernels.activation import activate
from regrow.sparse.kernels import sparse_linear
from regrow.sparse.kernels.feed_forward import FEW_ROWS, sparse_feed_forward
from regrow.sparse.kernels.plan import joined
from regrow.sparse.linear import SparseLinear


def project(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """The layers' outputs for a matrix. Sparse ones run as one layer where they can, with one output side by side."""
    if all(map(_is_plain_sparse, layers)) and len({layer.bias is None for layer in layers}) == 1:
        plan = joined([layer._plan() for layer in layers])
        if plan is not None:
            bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
            return [sparse_linear(x, torch.cat([layer.values for layer in layers]), bias, plan)]
    return [linear(layer, x) for layer in layers]


def feed_forward(up: Any, kind: str, down: Any, x: Tensor) -> Tensor:
    """`down(activation(up(x)))` for a matrix."""
    if _is_plain_sparse(up) and _is_plain_sparse(down) and len(x) > FEW_ROWS:
        return sparse_feed_forward(x, kind, *((layer.values, layer.bias, layer._plan()) for layer in (up, down)))
    return linear(down, activate(linear(up, x), kind))


def _is_plain_sparse(layer: nn.Module) -> bool:
    """In a step that ends in a regrowth, a layer records its own input and gradient."""
    return type(layer) is SparseLinear and layer._recorder is None and not layer._sharded
