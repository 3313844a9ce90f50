"""From a task to a network that is ready to train: sparse, in its precision, cut into blocks and surveyed.

Every process does this to the whole model, so all of them come to the same answers.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.nest import tensors_in
from regrow.base.numbers import CPU
from regrow.config.lengths import Timeline
from regrow.config.schema import Config
from regrow.config.sparsity import SparsitySection
from regrow.engine.batch_norm import BatchNorms
from regrow.engine.batches import Batches, MicroBatch
from regrow.engine.blocks import Block, blocks_of, evaluating, one_block
from regrow.engine.compiling import compiled
from regrow.engine.objective import Objective, shifts_labels
from regrow.engine.placement import Feeder, host_embeddings, move, tensors_of, visiting
from regrow.engine.survey import Entangled, Measure, Visitor, call_chain, measure, watching_state
from regrow.engine.task import Extras, Task
from regrow.optim.precision import Precision
from regrow.optim.settings import ParameterSettings, parameter_settings
from regrow.sparse.sparsify import sparsify
from regrow.sparse.stored import describe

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
    """Of the whole state dict, which a process may hold only part of later."""
    sparse: dict[str, Any]
    """What a checkpoint says of each sparse layer."""
    on_host: Collection[Tensor]
    """The embedding tables that never go to the device."""

    @property
    def flops_per_sample(self) -> float:
        """Of forward and backward, going by the first micro-batch."""
        return sum(measure.flops for measure in self.measures) / self.measured_rows


def prepare(
    task: Task, config: Config, batches: Batches, timeline: Timeline | None, device: torch.device = CPU
) -> Network:
    """Changes the task's model in place. What would go wrong hours into the run is refused here.

    Without a timeline the network will only be scored, so it is surveyed in eval mode.
    """
    model = task.model
    if not isinstance(model, nn.Module):
        raise InputError(f"Task.model is a {type(model).__name__}; give an nn.Module")
    if config.sparsity:
        _make_sparse(model, config.sparsity, task._extras, int(config.seed))
    _check_state(model)
    precision = Precision.of(config.precision, device)
    precision.cast_model(model)
    trainable = parameter_settings(model, config.optimizer)
    blocks: Sequence[Block] = blocks_of(task)
    # `from_pretrained` leaves a whole model in eval mode, but a part that was put in it on its own stays so.
    if timeline is None or not model.training:
        for module in (model, *(block.module for block in blocks)):
            module.train(timeline is not None)

    on_host = _tables_on_host(model, config, device, trainable if timeline else ())
    fits_whole = device == CPU or len(set(config.layout.stage_processes)) == 1
    placed = [module for module in (task.loss, model if fits_whole else None) if isinstance(module, nn.Module)]
    move((tensor for tensor in tensors_of(*placed) if tensor not in on_host), device)
    visit, feed = partial(visiting, device=device, staying=on_host), Feeder(device)

    norms, first = BatchNorms(model), feed(batches.fetch(0, 0))
    with norms.intercepted(), watching_state(model) as stateful:
        objective = Objective(task, shifts_labels(task, first, partial(call_chain, blocks, precision, visit)))
        blocks, measures = _survey(blocks, objective, precision, first, visit)
        if timeline and norms.modules and (lone := _lone_row(batches, timeline)):
            call_chain(blocks, precision, visit, feed(lone.inputs))
        if task.blocks is not None and fits_whole:
            _compare_with_model(model, blocks, partial(call_chain, precision=precision, visit=visit), first)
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
    )


def _make_sparse(model: nn.Module, section: SparsitySection, extras: Extras, seed: int) -> None:
    if section.density is None and not section.layers:
        return
    sparsify(
        model,
        section.density,
        block=section.block,
        distribution=section.distribution,
        init=section.init or ("fresh" if extras.from_scratch else "magnitude"),
        exclude=(*section.exclude, *extras.dense),
        layers=section.layers,
        seed=seed,
    )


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
            raise InputError(f"{name} is on the device {tensor.device}; return the model with its weights on the CPU")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.layout != torch.strided:
            raise InputError(f"{name} is a {tensor.layout} tensor; store it dense, or as its indices and its values")
    for parameter in model.parameters():
        if torch.empty_like(parameter, device="meta").stride() != parameter.stride():
            parameter.data = parameter.data.clone()  # a view with gaps, which fused optimisers would misread


def _survey(
    blocks: Sequence[Block], objective: Objective, precision: Precision, batch: MicroBatch, visit: Visitor
) -> tuple[Sequence[Block], list[Measure]]:
    try:
        return blocks, measure(blocks, objective, precision, batch, visit)
    except Entangled as entangled:
        if objective.task.blocks is not None:
            raise InputError(f"Task.blocks is not a chain: {entangled}; merge those blocks into one") from None
        log.info("The model runs as one block, since %s.", entangled)
    whole = one_block(objective.task.model)
    return whole, measure(whole, objective, precision, batch, visit)


def _lone_row(batches: Batches, timeline: Timeline) -> MicroBatch | None:
    """A micro-batch of one row that the run will meet. Only an epoch's last step differs from the others."""
    for step in (0, min(timeline.total_steps, timeline.steps_per_epoch) - 1):
        if 1 in (rows := batches.micro_rows(step)):
            return batches.fetch(step, rows.index(1))
    return None


def _compare_with_model(model: nn.Module, blocks: Sequence[Block], call: Callable[..., Any], batch: MicroBatch) -> None:
    """The blocks are what is trained, and the model is what is exported. A model that draws at random may differ."""
    with evaluating(model, blocks):
        chained = tensors_in(call(blocks, value=batch.inputs))
        try:
            direct = tensors_in(call(one_block(model), value=batch.inputs))
        except (NotImplementedError, TypeError):  # the model only holds the blocks, or takes its input in another form
            return
    for ours, theirs in zip(chained, direct, strict=False):
        comparable = ours.shape == theirs.shape and ours.is_floating_point()
        if comparable and (ours - theirs).norm() > 0.05 * theirs.norm():
            log.warning("The chain of Task.blocks gives another output than Task.model does; the blocks are trained.")
            return
