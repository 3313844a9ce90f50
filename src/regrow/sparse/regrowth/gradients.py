"""Growth gradients: the gradient that a sparse layer would have had if it were dense, a tile at a time.

A tile's gradient has one definition. Each call of the layer gives the product of the tile's output gradients and the
inputs; a micro-batch's products are added in the order of their backward passes; and micro-batches are added by the
ordered sum. It makes no difference to the bits who does a part of that, or when. So a replica keeps a layer's inputs
and output gradients while they are the smaller, and a small layer's sums once they are not.

Replicas then send each other all that they keep. Under FSDP that would not fit, and the bits depend on the number of
ranks anyway. So there each rank works out its own part of a tile, and the parts are summed as they travel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from regrow.base.group import Group
from regrow.base.ordered_sum import OrderedSum, Subtree, finish
from regrow.sparse.kernels.conv import Geometry
from regrow.sparse.kernels.dense import matmul
from regrow.sparse.pattern import Grid
from regrow.sparse.recording import Call

_FOLD_LIMIT = 2**24  # entries; a larger layer never holds anything of its dense size


def bytes_kept(grid: Grid, rows: int, itemsizes: tuple[int, int], sums: int) -> int:
    """About what a replica keeps of a layer for `rows` rows, or once folded for so many partial sums.

    `itemsizes` are those of its inputs and of its outputs' gradients.
    """
    size = rows * (grid.in_features * itemsizes[0] + grid.out_features * itemsizes[1])
    return 4 * sums * grid.shape.numel() if _folds(grid, size) else size


def _folds(grid: Grid, size: int) -> bool:
    """Whether the dense gradient, in fp32, takes the place of calls of so many bytes."""
    return grid.shape.numel() <= min(size // 4, _FOLD_LIMIT)


def _product(call: Call, outputs: slice, device: torch.device) -> Tensor:
    """One call's part of the gradient of these rows of the matrix, in at least fp32.

    A convolution is unfolded one tap at a time.
    """
    dtype = torch.promote_types(call.gradients.dtype, torch.float32)
    # Another replica's rows are copied to reach a GPU. So are ours, since strides and alignment may decide rounding.
    gradients = _rows(call.gradients)[:, outputs].to(device, dtype, copy=True, memory_format=torch.contiguous_format).T
    if call.inputs is None:
        return gradients.contiguous()
    inputs = call.inputs.to(device, dtype)
    with torch.autocast(device.type, enabled=False):
        if call.geometry is None:
            return matmul(gradients, _rows(inputs))
        return torch.cat([matmul(gradients, _rows(seen)) for seen in _taps(inputs, call.geometry)], dim=1)


def _taps(images: Tensor, geometry: Geometry) -> Iterator[Tensor]:
    """For each tap of the kernel, a view of the pixel that it meets at each place of the output."""
    windows = F.pad(images, (0, 0, *geometry.padding))
    for axis in range(2):
        windows = windows.unfold(1 + axis, geometry.reach[axis], geometry.stride[axis])[..., :: geometry.dilation[axis]]
    return (tap for row in windows.unbind(-2) for tap in row.unbind(-1))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


@dataclass(init=False, eq=False)
class _TileSum:
    """One replica's part of one tile's gradient. The newest micro-batch stays out of the tree: more may come of it."""

    subtrees: list[Subtree[Tensor]]

    def __init__(self, outputs: slice, calls: Sequence[tuple[int, Call]], device: torch.device) -> None:
        self._outputs = outputs
        self._device = device
        micro, first = calls[0]
        self.subtrees = [Subtree(micro, 1, _product(first, self._outputs, device))]
        for micro, call in calls[1:]:
            self.add(micro, call)

    def add(self, micro: int, call: Call) -> None:
        product, newest = _product(call, self._outputs, self._device), self.subtrees[-1]
        if micro == newest.start and newest.value is not None:
            newest.value.add_(product)
            return
        earlier = OrderedSum[Tensor](Tensor.add_, start=self.subtrees[0].start)
        for subtree in self.subtrees:
            earlier.push(subtree.start, subtree.value, subtree.size)
        self.subtrees = [*earlier.subtrees, Subtree(micro, 1, product)]


@dataclass(eq=False)
class GrowthGradients:
    """One replica's part of one layer's dense gradient in one step. It is false until a call is added.

    Replicas send it to each other, so all that it holds must be data, as `base.encoding` describes.
    """

    _grid: Grid
    _calls: list[tuple[int, Call]] = field(default_factory=list)
    _bytes: int = 0
    _sums: dict[range, _TileSum] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self._calls or self._sums)

    def add(self, micro: int, call: Call) -> None:
        """File a call under its global micro-batch index, which never falls."""
        if self._sums:
            for tile_sum in self._sums.values():
                tile_sum.add(micro, call)
            return
        self._calls.append((micro, call))
        self._bytes += call.gradients.nbytes + (0 if call.inputs is None else call.inputs.nbytes)
        if _folds(self._grid, self._bytes):
            self._sums = {tile: self._sum(tile, call.gradients.device) for tile in self._grid.tiles()}
            self._calls = []

    def subtrees(self, tile: range, device: torch.device) -> list[Subtree[Tensor]]:
        return (self._sums.get(tile) or self._sum(tile, device)).subtrees

    def _sum(self, tile: range, device: torch.device) -> _TileSum:
        return _TileSum(self._grid.outputs_of(tile), self._calls, device)


def stacked_calls(
    replicas: Sequence[GrowthGradients], grid: Grid, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """All the inputs and output gradients of a linear layer, in order and unpadded, if it is too large to be folded."""
    if grid.kernel or grid.shape.numel() <= _FOLD_LIMIT:
        return None
    calls = [call for replica in replicas for _, call in replica._calls]
    if any(call.inputs is None for call in calls):
        return None
    inputs = torch.cat([_rows(cast(Tensor, call.inputs).to(device, torch.float32)) for call in calls])
    gradients = torch.cat([_rows(call.gradients.to(device, torch.float32)) for call in calls])
    return inputs[:, : grid.in_features], gradients[:, : grid.out_features]


def tile_gradient(replicas: Sequence[GrowthGradients], tile: range, device: torch.device) -> Tensor:
    """The dense gradient of a tile's block rows, from the replicas that have a part of it, in their order.

    It is a new tensor, which the caller may change.
    """
    subtrees = (subtree for replica in replicas for subtree in replica.subtrees(tile, device))
    total = finish(subtrees, lambda left, right: left.to(device) + right.to(device))  # others' arrive on the CPU
    assert total is not None
    is_held = any(total is part.value for each in replicas if each._sums for part in each._sums[tile].subtrees)
    return total.to(device, copy=is_held)


def reduced_gradient(own: GrowthGradients, tiles: Sequence[range], group: Group, like: Tensor) -> Tensor | None:
    """Sum the ranks' parts of each tile's gradient on the rank that has the tile's index. Collective.

    It returns this rank's sum, with the device and dtype of `like`, or None if there are too few tiles.
    """
    grid, mine = own._grid, None
    for rank, tile in enumerate(tiles):
        shape = len(tile) * grid.block_outputs, grid.columns * grid.block_inputs
        part = tile_gradient([own], tile, like.device).to(like.dtype).contiguous() if own else like.new_zeros(shape)
        dist.reduce(part, group=group.handle, group_dst=rank)
        if rank == group.rank:
            mine = part
        del part
    return mine
