"""From a task to a network that is ready to train: sparse, in its precision, cut into blocks and profiled.

Every process does this to the whole model, so all of them come to the same answers. Deferred weights are loaded for
one block at a time, unless this process is going to hold them all.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.deferred import drop, is_absent, is_deferred, load, tensors_of, was_changed
from regrow.base.errors import InputError
from regrow.base.numbers import CPU
from regrow.base.pytree import map_tensors, tensors_in
from regrow.base.task import Task
from regrow.config.lengths import Timeline
from regrow.config.schema import Config
from regrow.config.sparsity import SparsitySection
from regrow.data.batches import Batches, MicroBatch
from regrow.model.batch_norm import BatchNorms
from regrow.model.blocks import Block, blocks_of, cut, one_block, widen
from regrow.model.chain_check import require_same_as_model
from regrow.model.compiling import compiled
from regrow.model.denominators import find_denominators
from regrow.model.lessons import Lessons, is_worth_keeping
from regrow.model.objective import Objective, shifts_labels
from regrow.model.placement import Feeder, host_embeddings, move, visiting
from regrow.model.profiling import (
    TRIAL,
    Entangled,
    FlopMeter,
    Measure,
    Visitor,
    call_chain,
    measure,
    try_loss,
    watching_state,
)
from regrow.model.shapes_only import ShapesOnly, is_too_large_to_run
from regrow.model.sparsifying import make_sparse, restore_for_trial, targets_of
from regrow.model.teacher import Teacher
from regrow.optim.precision import Precision
from regrow.optim.settings import ParameterSettings, parameter_settings
from regrow.runs.digests import model_digests, weights_sha256
from regrow.sparse.pruning.schedule import Target
from regrow.sparse.stored import Descriptions, describe

_TRIALS = 3

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Network:
    task: Task
    blocks: Sequence[Block]
    objective: Objective
    precision: Precision
    norms: BatchNorms
    trainable: Mapping[str, ParameterSettings]
    measures: Sequence[Measure]
    measured_rows: int
    stateful: Sequence[str]
    """The modules, other than norms, that change their own state in forward."""
    shapes: Mapping[str, torch.Size]
    """The shapes of the whole state dict at the start. A process may hold only part of it later."""
    sparse: dict[str, Any]
    """The description of each sparse layer at the start."""
    on_host: Collection[Tensor]
    """The embedding tables that never go to the device."""
    targets: Mapping[str, Target]
    """The layers that gradual pruning cuts."""
    holding: bool
    """The process is going to load its own deferred weights for good."""
    shapes_only: bool
    """No block has been computed, so what depends on values is unchecked. Only a dry run can use such a network."""
    teacher: Teacher | None = None

    def flops(self, blocks: Mapping[str, int]) -> int:
        """Of forward and backward on the first micro-batch, if sparse layers have these numbers of active blocks."""
        cut = {name: self.sparse[name]["blocks"] - count for name, count in blocks.items()}
        saved = (flops * cut.get(name, 0) for each in self.measures for name, flops in each.flops_per_block.items())
        return sum(measure.flops for measure in self.measures) - sum(saved)


def prepare(
    task: Task,
    config: Config,
    batches: Batches,
    timeline: Timeline | None,
    device: torch.device = CPU,
    stored: Descriptions | None = None,
    *,
    resumed: bool = False,
    calibrate: bool = True,
    holding: bool = True,
    dry: bool = False,
) -> Network:
    """Changes the task's model in place. What would go wrong hours into the run is refused here.

    Without a timeline the network will only be scored, so it is profiled in eval mode. `stored` describes the sparse
    layers of a checkpoint that is about to be loaded, and then decides which layers are sparse, and their sizes.
    Without `calibrate`, magnitudes stand in for Wanda and SparseGPT, which gives layers of the same sizes at once.
    Without `holding`, even a layout of one process loads only a block at a time. `dry` implies that, and has a very
    large model profiled by its shapes alone.
    """
    model = task.model
    if not isinstance(model, nn.Module):
        raise InputError(f"Task.model is a {type(model).__name__}; give an nn.Module")
    sparsity = config.sparsity or SparsitySection()
    if not (timeline and timeline.total_steps):  # no step would make the later cuts
        sparsity = sparsity.model_copy(update={"start_density": None})
    _require_untouched(model)
    holding, shapes_only = holding and not dry, dry and is_too_large_to_run(model)
    if shapes_only:  # layers of the same sizes, at the least cost
        init = "nonzero" if sparsity.init == "nonzero" else "fresh"  # only its zeros tell those sizes
        device, sparsity = CPU, sparsity.model_copy(update={"init": init})
    holds_all = holding and len(set(config.layout.stage_processes)) == 1
    if stored is not None:
        restore_for_trial(model, stored)
    elif config.sparsity or timeline:
        make_sparse(sparsity, task, int(config.seed), calibrate=calibrate, holds_all=holds_all)
    targets = targets_of(sparsity, task)
    _check_state(model)
    trainable = parameter_settings(model, config.optimizer)
    blocks: Sequence[Block] = blocks_of(task)
    # `from_pretrained` leaves a whole model in eval mode, but a part that was put in it on its own stays so.
    if timeline is None or not model.training:
        for module in (model, *(block.module for block in blocks)):
            module.train(timeline is not None)

    on_host = _tables_on_host(model, config, device, trainable if timeline else ())
    placed = tensors_of(*(each for each in (task.loss, model if holds_all else None) if isinstance(each, nn.Module)))
    load(placed)
    move((tensor for tensor in placed if tensor not in on_host), device)
    visit, feed = _visitor(device, on_host, shapes_only=shapes_only), Feeder(device)

    norms, trials = BatchNorms(model), _trial_batches(batches)
    if task.blocks is not None and task.check_blocks and not shapes_only:
        inputs = [feed(batch.inputs) if holds_all else batch.inputs for batch in trials]
        with watching_state(model):
            require_same_as_model(model, blocks, *_as_stored(model, inputs, tf32=config.precision.tf32))
    precision = Precision.of(config.precision, device)
    precision.cast_model(model)

    first = feed(trials[0])
    with norms.intercepted(), watching_state(model) as stateful:
        objective = Objective(task, shifts_labels(task, first, partial(call_chain, blocks, precision, visit)))
        blocks, measures = _profile(blocks, objective, precision, first, visit, backward=timeline is not None)
        if timeline and timeline.total_steps and norms.modules and (lone := _lone_row(batches, timeline)):
            call_chain(blocks, precision, visit, feed(lone.inputs))
        if task.count is None and not shapes_only:
            tried = [try_loss(blocks, objective, precision, visit, feed(batch)) for batch in trials]
            split = timeline is not None and len(batches.micro_rows(0)) > 1
            objective = replace(objective, denominators=find_denominators(tried, split=split, resumed=resumed))
    # What the trial wrote to a deferred weight is lost where a block is dropped, so it must be lost here too.
    drop(filter(is_deferred, tensors_of(*map(model.get_submodule, stateful))))
    return Network(
        task=task,
        blocks=compiled(blocks, exact=config.compute.exact) if config.compute.compile else blocks,
        objective=objective,
        precision=precision,
        norms=norms,
        trainable=trainable,
        measures=measures,
        measured_rows=first.rows,
        stateful=tuple(dict.fromkeys(stateful)),
        shapes={name: tensor.shape for name, tensor in model.state_dict().items()},
        sparse=describe(model),
        on_host=on_host,
        targets=targets,
        holding=holding,
        shapes_only=shapes_only,
    )


def with_teacher(network: Network, teacher_task: Task, config: Config, batches: Batches, epochs: float) -> Network:
    """A teacher that does not fit the student is refused here, on a micro-batch. That also shows what it costs."""
    assert config.distill
    if not config.distill.dropout:
        for module in network.task.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    precision, blocks, shifted = network.precision, network.blocks, network.objective.shifted
    shapes_only = network.shapes_only or (not network.holding and is_too_large_to_run(teacher_task.model))
    checksum = weights_sha256(model_digests(teacher_task.model)) if network.holding else ""
    teacher = Teacher.of(teacher_task, network.task, len(blocks), config.distill, precision, checksum, shifted=shifted)
    visit = _visitor(precision.device, network.on_host, shapes_only=shapes_only)
    batch = Feeder(precision.device)(batches.fetch(0, 0))
    value = taught = batch.inputs
    flops, sizes, outputs = [], [], []
    with network.norms.intercepted(), watching_state(network.task.model):
        for block in blocks:
            with visit(nn.ModuleList([block.module, *teacher.modules(block.index)])):
                with FlopMeter() as meter:
                    taught = teacher.call(block.index, taught)
                flops.append(meter.flops)
                outputs.append(sum(tensor.nbytes for tensor in tensors_in(taught)))
                sizes.append(teacher.feature_bytes(block, taught) * batches.samples // batch.rows)
                value, _ = cut(block.call(value, precision, TRIAL))
                teacher.block_terms(block, value, taught)
                if block is blocks[-1]:
                    teacher.weighted({}, widen(value), taught, batch.target)
    separate, teacher = network.task.separate, replace(teacher, output_bytes=outputs)
    if not (separate and precision.device == CPU and is_worth_keeping(epochs, sum(sizes))):
        return replace(network, teacher=replace(teacher, flops=flops, kept_bytes=[0] * len(sizes)))
    flops = [round(each / epochs) for each in flops]
    return replace(network, teacher=replace(teacher, lessons=Lessons(separate), flops=flops, kept_bytes=sizes))


def _visitor(device: torch.device, on_host: Collection[Tensor], *, shapes_only: bool) -> Visitor:
    return ShapesOnly().visit if shapes_only else partial(visiting, device=device, staying=on_host)


def _require_untouched(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if was_changed(parameter):
            raise InputError(f"{name} was changed after it was deferred; finish the model first, or leave it whole")


def _trial_batches(batches: Batches) -> list[MicroBatch]:
    """The first few micro-batches. One alone may happen to have no padding, or labels of only one class."""
    steps = range(min(batches.steps_per_epoch, _TRIALS))
    places = [(step, micro) for step in steps for micro in range(len(batches.micro_rows(step)))]
    return [batches.fetch(*place) for place in places[:_TRIALS]]


def _as_stored(model: nn.Module, inputs: Any, *, tf32: bool) -> tuple[Any, float]:
    """Inputs in the dtype of a model that has not been cast yet, and how far rounding may move its outputs."""
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    tolerance = 0.05 if dtype.itemsize == 2 else 0.01 if tf32 else 1e-4
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs), tolerance


def _tables_on_host(model: nn.Module, config: Config, device: torch.device, trained: Collection[str]) -> set[Tensor]:
    tables = host_embeddings(model, device) if config.layout.host_embedding else {}
    if name := next((name for name in tables.values() if name in trained), None):
        raise InputError(
            f"layout.host_embedding would have {name} trained on the host, which rounds otherwise than the GPU; "
            "add it to optimizer.freeze, or turn layout.host_embedding off"
        )
    return set(tables)


def _check_state(model: nn.Module) -> None:
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"the model's state {name} is not a tensor, so no checkpoint could hold it; use a buffer")
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{name} belongs to a lazy module; call the model once before you return the task")
        if tensor.device.type != "cpu":
            hint = "call regrow.defer_weights" if tensor.is_meta else "return the model with its weights on the CPU"
            raise InputError(f"{name} is on the device {tensor.device}; {hint}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.layout != torch.strided:
            raise InputError(f"{name} is a {tensor.layout} tensor; store it dense, or as its indices and its values")
    for parameter in model.parameters():
        if not is_absent(parameter) and torch.empty_like(parameter, device="meta").stride() != parameter.stride():
            parameter.data = parameter.data.clone()  # a view with gaps, which fused optimisers would misread


def _profile(
    blocks: Sequence[Block],
    objective: Objective,
    precision: Precision,
    batch: MicroBatch,
    visit: Visitor,
    *,
    backward: bool,
) -> tuple[Sequence[Block], list[Measure]]:
    try:
        return blocks, measure(blocks, objective, precision, batch, visit, backward=backward)
    except Entangled as entangled:
        if objective.task.blocks is not None:
            raise InputError(f"Task.blocks is not a chain: {entangled}; merge those blocks into one") from None
        log.info("The model runs as one block, since %s.", entangled)
    whole = one_block(objective.task)
    return whole, measure(whole, objective, precision, batch, visit, backward=backward)


def _lone_row(batches: Batches, timeline: Timeline) -> MicroBatch | None:
    """A micro-batch of one row that the run will meet. Only an epoch's last step differs from the others."""
    for step in (0, min(timeline.total_steps, timeline.steps_per_epoch) - 1):
        if 1 in (rows := batches.micro_rows(step)):
            return batches.fetch(step, rows.index(1))
    return None
