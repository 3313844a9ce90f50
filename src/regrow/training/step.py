"""The step. One process is the case of one replica and one stage: there is no other path."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from itertools import chain, permutations

import torch
from torch import Tensor

from regrow.base.errors import RunError
from regrow.base.numbers import CPU, Number
from regrow.data.batches import MicroBatch
from regrow.distributed.link import gather
from regrow.distributed.shards import share_updates
from regrow.model.compiling import uncompiled
from regrow.model.metric_sums import MetricSums, means, subtrees_of, total_across
from regrow.model.non_finite import Fault, Inspector
from regrow.model.objective import sum_counts
from regrow.optim.clipping import clip_factor, gradient_norms, total_norm
from regrow.training.pipeline import Learning, Pass
from regrow.training.trainer import Trainer, values_name


@dataclass(frozen=True)
class Totals:
    """What forward and backward found. All but `gradients` is the same on every process."""

    gradients: dict[str, Tensor]
    """Of the parameters that this process updates, summed over the whole batch, and still times `loss_scale`."""
    loss_scale: float
    gradient_norm: Number
    tally: MetricSums
    sample: dict[str, str] | None
    fault: Fault | None


@dataclass(frozen=True)
class Regrown:
    moved: float
    """The share of the active blocks that moved."""
    factor: float
    seconds: float
    layers: dict[str, float]
    """The share that moved in each layer."""


def forward_backward(trainer: Trainer, step: int, batch: Sequence[MicroBatch], *, inspect: bool) -> Totals:
    """`batch` is this replica's share of the step, or nothing on a process that has neither end of the pipeline."""
    config, topology, pipeline = trainer.config, trainer.topology, trainer.pipeline
    stopwatch, watcher = pipeline.stopwatch, trainer.watcher
    micro_count = len(trainer.batches.micro_rows(step))
    share, scale = topology.share(micro_count), trainer.loss_scale.at(step)

    counts, step_counts = {}, {}
    if pipeline.last in pipeline.stages:
        counts = {micro.index: trainer.network.objective.counts(micro) for micro in batch}
        with stopwatch("idle"):  # so little is sent that the time goes in waiting for the slowest replica's data
            everyones = topology.replicas.all_gather_object([*counts.values()])
        step_counts = sum_counts(chain(*everyones))

    trainer.sums.begin(share, micro_count)
    trainer.regrowth.arm(step)
    watcher.begin(step)
    work = Pass(
        pipeline,
        (config.seed, "train", step),
        share,
        {micro.index: micro for micro in batch},
        counts,
        Learning(config.layout.schedule, step_counts, scale, trainer.sums.add, trainer.regrowth.collect),
        Inspector() if inspect else None,
        [watcher.see_output] if watcher.looking else (),
        wants_metrics=config.log.metrics,
        wants_sample=config.log.samples and trainer.timeline.is_due(step + 1, config.log.every, config.log.start),
    )
    with uncompiled() if config.compute.compile and trainer.regrowth.due(step) else nullcontext():
        work.run()
    stopwatch.wait_for_all()
    with stopwatch("communication" if topology.world.size > 1 else "backward"):
        gradients = _add_tied(trainer, trainer.sums.finish())
    if watcher.looking:
        watcher.see_gradients(gradients, scale)

    fault = min(work.inspector.faults, default=None) if work.inspector else None
    with stopwatch("update"):
        found = gradient_norms(gradients), subtrees_of(work.tallies, share), work.sample, fault
    with stopwatch("communication"):
        norms, subtrees, samples, faults = zip(*gather(topology.world, found, topology.device), strict=True)
    return Totals(
        gradients,
        scale,
        total_norm({name: norm for part in norms for name, norm in part.items()}) / scale,
        total_across(subtrees, topology.pipeline.size),
        next(filter(None, samples), None),
        min(filter(None, faults), default=None),
    )


def accept(trainer: Trainer, step: int, batch: Sequence[MicroBatch], totals: Totals) -> bool:
    """Whether to update. An overflow is skipped where the loss is scaled, and otherwise it ends the run.

    On a GPU, asking would make the host wait. So where the answer could only end the run, `loop.read_back` asks later.
    """
    loss_scale = trainer.loss_scale
    later = trainer.topology.device != CPU and not (loss_scale.tolerates_overflow or trainer.config.log.check_finite)
    finite = later or is_finite(totals.gradient_norm, totals.tally)
    loss_scale.update(not finite)
    patient = loss_scale.tolerates_overflow and loss_scale.skips_in_a_row < trainer.config.precision.max_skips
    if totals.fault is None and (finite or patient):
        return finite

    fault = totals.fault or forward_backward(trainer, step, batch, inspect=True).fault
    where = fault or "each micro-batch is finite, but the sum of their gradients or statistics is not"
    if totals.fault is None and loss_scale.tolerates_overflow:
        what = f"{loss_scale.skips_in_a_row} updates in a row overflowed, the last at loss scale {totals.loss_scale:g}"
        raise RunError(f"step {step + 1}: {what}; {where}")
    raise RunError(f"step {step + 1}: the run has met a NaN or an infinity; {where}")


def is_finite(gradient_norm: Number, tally: MetricSums) -> bool:
    losses, statistics = means(tally, "loss").values(), means(tally, "statistics").values()
    return all(map(math.isfinite, [gradient_norm, *losses])) and all(each.isfinite().all() for each in statistics)


def update(trainer: Trainer, step: int, totals: Totals) -> Regrown | None:
    """Move the weights and the batch norms' statistics and, when it is due, the pattern."""
    gradients, stopwatch = totals.gradients, trainer.pipeline.stopwatch
    factor = clip_factor(totals.gradient_norm, trainer.config.optimizer.clip_norm) / totals.loss_scale
    if gradients and isinstance(factor, Tensor):
        torch._foreach_mul_(list(gradients.values()), factor.float())
    elif gradients and factor != 1:
        torch._foreach_mul_(list(gradients.values()), factor)
    due = trainer.regrowth.due(step)
    # The optimiser may overwrite its gradients, and a rule may want them.
    kept = {name: gradients[key].clone() for name in trainer.layers if due and (key := values_name(name)) in gradients}

    trainer.updater.step(gradients, step, trainer.rate(step))
    if trainer.ownership.owners is not None:
        with stopwatch("communication"):
            share_updates(trainer.parameters, trainer.ownership.owners, trainer.topology.replicas)
    trainer.network.norms.apply(totals.tally)
    if not due:
        return None
    with stopwatch("regrowth"), trainer.updater.fetched(map(values_name, trainer.layers)):
        return _regrow(trainer, step, kept, totals.loss_scale)


def _add_tied(trainer: Trainer, sums: Mapping[tuple[str, int], Tensor]) -> dict[str, Tensor]:
    """One gradient for each parameter: that of a tied one is the sum over its blocks, in their order."""
    ownership, link, me = trainer.ownership, trainer.pipeline.link, trainer.topology.pipeline.rank
    gradients = {name: part for (name, _), part in sums.items()}
    if not trainer.tied:
        return gradients
    parts, expected = dict(sums), []
    for name in trainer.tied:
        mine = {(name, block): sums[name, block] for block in ownership.uses[name] if (name, block) in sums}
        for source, target in permutations(ownership.holders(name), 2):  # in one order on every process
            if source == me:
                link.send(target, name, mine)
            elif target == me:
                link.expect(source, name)
                expected.append((source, name))
    for source, name in expected:
        for use, part in link.receive(source, name).items():
            parts[use] = torch.empty_like(trainer.updated[name], dtype=part.dtype).copy_(part)
    link.flush()

    for name in trainer.tied:
        if found := [parts[name, block] for block in ownership.uses[name] if (name, block) in parts]:
            gradients[name] = reduce(Tensor.add_, found)
    return gradients


def _regrow(trainer: Trainer, step: int, gradients: Mapping[str, Tensor], scale: float) -> Regrown | None:
    started, regrowth, owners = time.perf_counter(), trainer.regrowth, trainer.ownership.owners
    if owners is not None:
        owners = {name: owners[values_name(name)] for name in trainer.layers if values_name(name) in owners}

    def slots(layer: str) -> Mapping[str, Tensor]:
        return trainer.updater.slots(values_name(layer))

    moves = regrowth.propose(step, gradients, slots, scale=scale, owners=owners)
    sizes = None if moves is None else {name: (move.moved, move.active) for name, move in moves.items()}
    by_process = trainer.topology.pipeline.all_gather_object(sizes)
    if moves is None or None in by_process:  # one stage's scores are not finite, so no stage moves, as in one process
        return None
    regrowth.apply(moves, slots)
    layers = {name: size for part in by_process for name, size in (part or {}).items()}
    if not layers:
        return None
    moved, active = map(sum, zip(*layers.values(), strict=True))
    shares = {name: layers[name][0] / layers[name][1] for name in trainer.network.sparse if name in layers}
    return Regrown(moved / active, regrowth.schedule.factor(step + 1), time.perf_counter() - started, shares)
