"""A sparse pattern, together with the forms of it that the kernels walk."""

import itertools
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from regrow.sparse.pattern import BlockSize, block_shape

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the input, the values and the bias

_serials = itertools.count()
_living: WeakValueDictionary[int, "Plan"] = WeakValueDictionary()


class Plan:
    """The pattern of one weight matrix. It is cheap to make, and never changes: make another after regrowth.

    `positions` are the sorted, distinct indices `block_row * block_columns + block_col` of its blocks.
    """

    def __init__(self, positions: Tensor, out_features: int, in_features: int, block: BlockSize) -> None:
        # Regrowth rewrites the layer's positions in place, and our forms are built later than now.
        self.positions = positions.clone(memory_format=torch.contiguous_format)
        self.out_features = out_features
        self.in_features = in_features
        self.block = block
        self.block_outputs, self.block_inputs = block_shape(block)
        self.block_columns = -(-in_features // self.block_inputs)
        self.values_shape = (positions.shape[0], self.block_outputs, self.block_inputs)
        self.forms: dict[str, Any] = {}  # by back end, built on first use
        self.parts: list[int] = []  # the ids of the plans that it joins, if any
        # Operators take only tensors and numbers. A number would be compiled into a graph, so the id is a tensor.
        serial = next(_serials)
        self.pattern_id = torch.tensor(serial, device="cpu")
        _living[serial] = self

    def coordinates(self, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
        """Each block's row and column, counted in blocks."""
        return (self.positions // self.block_columns).to(dtype), (self.positions % self.block_columns).to(dtype)


def joined(plans: Sequence[Plan]) -> Plan | None:
    """The plan of one layer with all their outputs, and their values in turn. None if their blocks do not line up."""
    first, parts = plans[0], [int(plan.pattern_id) for plan in plans]
    if "joined" in first.forms and first.forms["joined"].parts == parts:
        return first.forms["joined"]
    positions, outputs = [], 0
    for plan in plans:
        if (plan.block, plan.in_features) != (first.block, first.in_features) or plan.out_features % plan.block_outputs:
            return None
        positions.append(plan.positions.long() + outputs // plan.block_outputs * plan.block_columns)
        outputs += plan.out_features
    whole = first.forms["joined"] = Plan(torch.cat(positions), outputs, first.in_features, first.block)
    whole.parts = parts
    return whole


def plan_of(pattern_id: Tensor | int) -> Plan:
    return _living[int(pattern_id)]


def empty_gradients(x: Tensor, values: Tensor, outputs: int, needed: Sequence[bool]) -> Gradients:
    return (
        x.new_empty(x.shape) if needed[0] else None,
        x.new_empty(values.shape) if needed[1] else None,
        x.new_empty(outputs) if needed[2] else None,
    )
