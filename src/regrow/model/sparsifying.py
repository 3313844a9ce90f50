"""Making a task's model sparse as a recipe or a checkpoint says, and the samples that calibrate the first cut."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.deferred import is_absent
from regrow.base.pytree import map_tensors
from regrow.base.seeding import generator_at
from regrow.base.task import Task
from regrow.base.wording import listed
from regrow.config.sparsity import SparsitySection
from regrow.data.batches import Batches
from regrow.model.blocks import Block, blocks_of
from regrow.optim.precision import Precision
from regrow.sparse.deferred import Scratch, defer_layer
from regrow.sparse.densities import choose_targets
from regrow.sparse.pattern import Grid
from regrow.sparse.pruning.calibration import Calibration
from regrow.sparse.pruning.one_shot import CALIBRATED
from regrow.sparse.pruning.schedule import Target
from regrow.sparse.sparsify import pruned_layers, sparse_layers, sparsify
from regrow.sparse.stored import Descriptions, blank, restore

_AS_STORED = Precision(torch.float32, torch.float32)  # it casts nothing

log = logging.getLogger("regrow")


def restore_for_trial(model: nn.Module, stored: Descriptions) -> None:
    """With random values, since zeros would hide from the trial what the loss depends on."""

    def for_trial(name: str, grid: Grid, count: int) -> tuple[Tensor, Tensor]:
        positions, values = blank(grid, count)
        return positions, values.normal_(std=0.02, generator=generator_at("trial", name))

    restore(model, stored)
    for name, layer in sparse_layers(model).items():
        make = partial(for_trial, name, layer._grid, len(layer.values))
        if is_absent(layer.values):
            defer_layer(layer, make)
        else:
            layer.values.data.copy_(make()[1])


def make_sparse(section: SparsitySection, task: Task, seed: int, *, calibrate: bool, holds_all: bool) -> None:
    """Layers that were pruned before keep their zeros, unless the section excludes them or asks for a dense model."""
    model, exclude = task.model, (*section.exclude, *task.dense)
    init: str | None = section.init or ("fresh" if task.from_scratch else None)
    if init is None and section.density != 1 and (pruned := pruned_layers(model, exclude)):
        init = "pruned"
        log.warning(
            "These layers were pruned before, and keep their zeros: %s. To let them fill in, give sparsity.density: 1, "
            "or name them in sparsity.exclude.",
            listed([name or "the model" for name in pruned], 5),
        )
    if section.density is not None or section.layers or init in ("nonzero", "pruned"):
        if init in CALIBRATED and not calibrate:
            init = "magnitude"
        on_disk = not holds_all and any(map(is_absent, model.parameters()))
        sparsify(
            model,
            section.density,
            block=section.block,
            distribution=section.distribution,
            init=init or "magnitude",
            exclude=exclude,
            layers=section.layers,
            seed=seed,
            calibration=calibration_of(task, section.calibration, seed, on_disk=on_disk)
            if init in CALIBRATED
            else None,
            start_density=section.start_density,
        )


def targets_of(section: SparsitySection, task: Task) -> dict[str, Target]:
    if section.start_density is None:
        return {}
    exclude, sparse = [*section.exclude, *task.dense], sparse_layers(task.model)
    targets = choose_targets(
        task.model, section.density, section.start_density, section.block, section.distribution, exclude, section.layers
    )
    falls = any(target.start > target.final for target in targets.values())
    return {name: target for name, target in targets.items() if falls and name in sparse}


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
