"""The gradient that a sparse layer would have had if it were dense, a tile at a time.

A tile's gradient has one definition. Each call of the layer gives the product of the tile's output gradients and the
inputs; a micro-batch's products are added in the order of their backward passes; and micro-batches are added by the
ordered sum. It makes no difference to the bits who does a part of that, or when. So a replica keeps a layer's inputs
and output gradients while they are the smaller, and a small layer's sums once they are not.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regrow.base.ordered_sum import OrderedSum, Subtree, finish
from regrow.sparse.pattern import Grid

_FOLD_LIMIT = 2**24  # entries; a larger layer never holds anything of its dense size


class Call(NamedTuple):
    """One call of a layer, as copies in at least fp32, one row a sample, with zeros up to whole blocks."""

    inputs: Tensor
    gradients: Tensor


Recorder = Callable[[Call], None]


def recorded(output: Tensor, inputs: Tensor, values: Tensor, recorder: Recorder) -> Tensor:
    """A layer's `output`, such that each backward pass from there to its `values` hands the call to `recorder`."""
    return output + _Listener.apply(values, _as_rows(inputs, values.shape[-1]), output.detach(), recorder)


class _Listener(torch.autograd.Function):
    """Zeros that seem to depend on a layer's values, so that they get its output's gradient whenever the values do.

    A hook on the output would also hear passes that want only the input's gradient, as for an adversarial example, and
    would be lost if the output were a view that is changed in place.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, inputs: Tensor, output: Tensor, recorder: Recorder) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.block, ctx.recorder = values.shape[-1], recorder
        return output.new_full((), -0.0).expand_as(output)  # adding +0 would change the bits of -0

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.recorder(Call(ctx.saved_tensors[0], _as_rows(gradient, ctx.block)))
        return None, None, None, None


def _as_rows(tensor: Tensor, block: int) -> Tensor:
    features = tensor.shape[-1]
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    rows = tensor.new_empty((*tensor.shape[:-1], features + -features % block), dtype=dtype)
    rows[..., :features] = tensor.detach()
    rows[..., features:] = 0
    return rows.view(-1, rows.shape[-1])


class _TileSum:
    """One replica's part of one tile's gradient. The newest micro-batch stays out of the tree: more may come of it."""

    def __init__(self, band: range, block: int, calls: Sequence[tuple[int, Call]], device: torch.device) -> None:
        self._outputs = slice(band.start * block, band.stop * block)
        self._device = device
        self._micro, first = calls[0]
        self._newest = self._product(first)
        self._earlier = OrderedSum[Tensor](Tensor.add_, start=self._micro)
        for micro, call in calls[1:]:
            self.add(micro, call)

    def add(self, micro: int, call: Call) -> None:
        if micro == self._micro:
            self._newest += self._product(call)
        else:
            self._earlier.push(self._micro, self._newest)
            self._micro, self._newest = micro, self._product(call)

    @property
    def subtrees(self) -> list[Subtree[Tensor]]:
        return [*self._earlier.subtrees, Subtree(self._micro, 1, self._newest)]

    def _product(self, call: Call) -> Tensor:
        with torch.autocast(self._device.type, enabled=False):
            return call.gradients[:, self._outputs].to(self._device).T @ call.inputs.to(self._device)


class Evidence:
    """What one replica has learnt of one layer's dense gradient in one step. It is false until there is any."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._calls: list[tuple[int, Call]] = []
        self._entries = 0
        self._sums: dict[range, _TileSum] = {}

    def __bool__(self) -> bool:
        return bool(self._calls or self._sums)

    def add(self, micro: int, call: Call) -> None:
        """File a call under its global micro-batch index, which never falls."""
        if self._sums:
            for tile_sum in self._sums.values():
                tile_sum.add(micro, call)
            return
        self._calls.append((micro, call))
        self._entries += call.inputs.numel() + call.gradients.numel()
        if self._grid.out_features * self._grid.in_features <= min(self._entries, _FOLD_LIMIT):
            self._sums = {band: self._sum(band, call.inputs.device) for band in self._grid.tiles()}
            self._calls = []

    def subtrees(self, band: range, device: torch.device) -> list[Subtree[Tensor]]:
        return (self._sums.get(band) or self._sum(band, device)).subtrees

    def _sum(self, band: range, device: torch.device) -> _TileSum:
        return _TileSum(band, self._grid.block, self._calls, device)


def tile_gradient(replicas: Sequence[Evidence], band: range, device: torch.device) -> Tensor:
    """The dense gradient of a band of block rows, from the replicas that have evidence, in their order."""
    subtrees = (subtree for evidence in replicas for subtree in evidence.subtrees(band, device))
    total = finish(subtrees, lambda left, right: left.to(device) + right.to(device))  # others' arrive on the CPU
    assert total is not None
    return total.to(device)
