"""How a compiled graph finds a layer's pattern of the moment, so that a new pattern needs no new graph."""

import itertools
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from regrow.sparse.kernels import Plan
from regrow.sparse.kernels.ops import define


class _Layer(Protocol):
    def _plan(self) -> Plan: ...


_serials = itertools.count()
_layers: WeakValueDictionary[int, _Layer] = WeakValueDictionary()


class TracedPlan(NamedTuple):
    """What is read of a `Plan` outside the operators. Only the id differs from one pattern to the next."""

    pattern_id: Tensor
    out_features: int
    in_features: int
    values_shape: tuple[int, ...]


def enrol(layer: _Layer) -> Tensor:
    """A key by which a graph can ask a layer for its plan, for as long as the layer lives."""
    serial = next(_serials)
    _layers[serial] = layer
    return torch.tensor(serial, device="cpu")


def living_layers() -> list[_Layer]:
    return list(_layers.values())


def _current_pattern_id(key: Tensor, values: Tensor) -> Tensor:
    """`values` change with the pattern, and are not read. They tell the compiler what the result depends on."""
    return _layers[int(key)]._plan().pattern_id.clone()


def _current_positions(key: Tensor, values: Tensor) -> Tensor:
    """For a graph that builds the dense weight. It cannot take the `CopiedPositions` of a copied layer."""
    return _layers[int(key)]._plan().positions.to(torch.int64, copy=True)


# The operator keeps the name under which exported graphs hold it.
current_pattern_id = define(
    "current_ticket(Tensor key, Tensor values) -> Tensor", _current_pattern_id, lambda key, _: torch.empty_like(key)
)
current_positions = define(
    "current_positions(Tensor key, Tensor values) -> Tensor",
    _current_positions,
    lambda key, values: values.new_empty(values.shape[0], dtype=torch.int64),
)
