"""The samples on which a run's first cut is calibrated, and the chain of blocks that takes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.pytree import map_tensors
from regrow.base.task import Task
from regrow.data.batches import Batches
from regrow.model.blocks import Block, blocks_of
from regrow.optim.precision import Precision
from regrow.sparse.deferred import Scratch
from regrow.sparse.pruning.calibration import Calibration

_AS_STORED = Precision(torch.float32, torch.float32)  # it casts nothing


class _Chain(nn.Sequential):
    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__(*(block.module for block in blocks))
        self._blocks = blocks

    def forward(self, /, *args: Any, **keywords: Any) -> Any:
        value = args[0] if args else keywords
        for block in self._blocks:
            value = block.call(value, _AS_STORED, ("calibration",))
        return value


def calibration_of(task: Task, count: int, seed: int, *, on_disk: bool = False) -> Calibration:
    """`count` training samples, or all if there are fewer.

    Every process takes all of them, one at a time and in one order. So the bits depend on neither the layout nor
    `batch.micro`, and no sample is padded to the length of another. With `on_disk`, a pruned block waits in a
    temporary file until its stage is known.
    """
    samples = Batches(task.train, task.collate, size=1, micro=1, seed=seed, purpose="calibration")
    dtype = next((weight.dtype for weight in task.model.parameters() if weight.is_floating_point()), torch.float32)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    inputs = [map_tensors(cast, samples.fetch(index, 0).inputs) for index in range(min(count, samples.samples))]
    blocks = blocks_of(task)
    return Calibration(_Chain(blocks) if len(blocks) > 1 else blocks[0].module, inputs, Scratch() if on_disk else None)
