"""The forms of a pattern that the kernels walk. Each is built on the pattern's device at first use, and kept."""

from typing import NamedTuple

import torch
from torch import Tensor

from regrow.sparse.kernels.plan import Plan


class Lines(NamedTuple):
    """The weight matrix or its transpose, a row of blocks at a time.

    Line `n` has the entries `starts[n]` to `starts[n + 1]`. An entry multiplies the block of features `sources[entry]`
    by `values[entry]`, or in the transpose by `values[order[entry]].T`.
    """

    starts: Tensor
    sources: Tensor
    order: Tensor | None


class Squares(NamedTuple):
    """A pattern in square blocks, which are all that the kernels take. Blocks of 4 x 1 become single weights.

    `order` has each one's place among the layer's own weights, unless the pattern is the layer's own.
    """

    plan: Plan
    order: Tensor | None

    def gather(self, values: Tensor) -> Tensor:
        return values if self.order is None else values.reshape(-1, 1, 1)[self.order]

    def scatter(self, singles: Tensor, shape: torch.Size) -> Tensor:
        if self.order is None:
            return singles
        return singles.new_zeros(shape.numel()).index_copy_(0, self.order, singles.flatten()).view(shape)


def as_squares(plan: Plan) -> Squares:
    """Building it for blocks of 4 x 1 waits for the GPU."""
    if plan.block_outputs == plan.block_inputs:
        return Squares(plan, None)
    if "singles" not in plan.forms:
        rows, columns = plan.coordinates()
        outputs = rows[:, None] * plan.block_outputs + torch.arange(plan.block_outputs, device=rows.device)
        positions, order = (outputs * plan.in_features + columns[:, None]).flatten().sort()
        inside = positions < plan.out_features * plan.in_features
        plan.forms["singles"] = Squares(Plan(positions[inside], plan.out_features, plan.in_features, 1), order[inside])
    return plan.forms["singles"]


def lines(plan: Plan, *, transposed: bool) -> Lines:
    key = "triton columns" if transposed else "triton rows"
    if key not in plan.forms:
        rows, columns = plan.coordinates(torch.int32)
        if transposed:
            columns, order = columns.sort(stable=True)
            form = Lines(_starts(columns, plan.in_features, plan), rows[order], _as_indices(order, plan))
        else:
            form = Lines(_starts(rows, plan.out_features, plan), columns, None)
        plan.forms[key] = form
    return plan.forms[key]


def groups(plan: Plan, size: int) -> Tensor:
    """The bounds, in `positions`, of runs of up to `size` blocks that lie in one row. Building it waits for the GPU."""
    key = f"triton groups of {size}"
    if key not in plan.forms:
        rows, _ = plan.coordinates(torch.int32)
        ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        firsts = (ranks % size == 0).nonzero().flatten()
        plan.forms[key] = _as_indices(torch.cat([firsts, firsts.new_full((1,), len(rows))]), plan)
    return plan.forms[key]


def _starts(targets: Tensor, features: int, plan: Plan) -> Tensor:
    bounds = torch.arange(-(-features // plan.block_inputs) + 1, dtype=targets.dtype, device=targets.device)
    return _as_indices(torch.searchsorted(targets, bounds), plan)


def _as_indices(indices: Tensor, plan: Plan) -> Tensor:
    """In 32 bits where that leaves a kernel room to count past the last block."""
    return indices.int() if plan.values_shape[0] < 2**30 else indices
