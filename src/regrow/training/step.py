"""The step. One process is the case of one replica and one stage: there is no other path."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from regrow.base.errors import RunError
from regrow.base.numbers import CPU, Number
from regrow.config.sparsity import SparsitySection
from regrow.data.batches import MicroBatch
from regrow.distributed.shards import share_updates
from regrow.model.compiling import uncompiled
from regrow.model.metric_sums import MetricSums, is_finite, subtrees_of, total_across
from regrow.model.non_finite import Fault, Inspector
from regrow.model.objective import sum_counts
from regrow.optim.norms import clip_factor, gradient_norms, total_norm
from regrow.sparse.regrowth.rules import Rule
from regrow.sparse.regrowth.update import Regrowth
from regrow.training.histograms import Histograms
from regrow.training.history import Cut, Regrown
from regrow.training.machine import returning_freed_memory
from regrow.training.pipeline import Learning, Pass
from regrow.training.state import TrainState, merged, values_name


@dataclass(frozen=True)
class Totals:
    """What forward and backward found. All but `gradients` is the same on every process."""

    gradients: dict[str, Tensor]
    """Of the parameters that this process updates, summed over the whole batch, and still times `loss_scale`."""
    loss_scale: float
    gradient_norm: Number
    sums: MetricSums
    sample: dict[str, str] | None
    fault: Fault | None


class Trainer:
    """Takes a state through the parts of a step. It keeps nothing from one step to the next."""

    def __init__(self, state: TrainState, rule: Rule | None) -> None:
        self.state, plan, pipeline = state, state.plan, state.pipeline
        self._regrowth = Regrowth(
            {name: layer for name, layer in pipeline.layers.items() if values_name(name) in pipeline.parameters},
            rule,
            plan.regrowth,
            pooling=(plan.config.sparsity or SparsitySection()).pooling,
            seed=int(plan.config.seed),
            group=state.topology.replicas,
        )
        self.histograms = Histograms(state, self._regrowth)

    def forward_backward(self, step: int, batch: Sequence[MicroBatch], *, inspect: bool = False) -> Totals:
        """`batch` is this replica's share of the step, or nothing on a process with neither end of the pipeline."""
        state, regrowth, histograms = self.state, self._regrowth, self.histograms
        config, topology, pipeline = state.plan.config, state.topology, state.pipeline
        stopwatch, rows = pipeline.stopwatch, state.plan.batches.micro_rows(step)
        share, scale = topology.share(len(rows)), state.loss_scale.at(step)

        counts, step_counts = {}, {}
        if pipeline.last in pipeline.stages:
            counts = {micro.index: pipeline.network.objective.counts(micro) for micro in batch}
            with stopwatch("idle"):  # so little is sent that the time goes in waiting for the slowest replica's data
                everyones = topology.replicas.all_gather_object([*counts.values()])
            step_counts = sum_counts(chain(*everyones))

        state.gradients.begin(share, len(rows))
        regrowth.arm(step)
        histograms.begin(step)
        work = Pass(
            pipeline,
            (config.seed, "train", step),
            share,
            rows,
            {micro.index: micro for micro in batch},
            counts,
            Learning(config.layout.schedule, step_counts, sum(rows), scale, state.gradients.add, regrowth.collect),
            Inspector() if inspect or config.log.check_finite else None,
            [histograms.see_output] if histograms.looking else (),
            wants_metrics=config.log.metrics,
            wants_sample=config.log.samples
            and state.plan.timeline.is_due(step + 1, config.log.every, config.log.start),
        )
        eager = regrowth.due(step) or step < state.plan.last_cut  # each cut would need new graphs
        with uncompiled() if config.compute.compile and eager else nullcontext():
            work.run()
        stopwatch.wait_for_all()
        with stopwatch("communication" if topology.world.size > 1 else "backward"):
            gradients = state.gradients.finish()
        if histograms.looking:
            histograms.see_gradients(gradients, scale)

        fault = min(work.inspector.faults, default=None) if work.inspector else None
        with stopwatch("update"):
            found = gradient_norms(gradients), subtrees_of(work.sums, share), work.sample, fault
        with stopwatch("communication"):
            norms, subtrees, samples, faults = zip(*topology.world.all_gather_object(found, topology.gpu), strict=True)
        return Totals(
            gradients,
            scale,
            total_norm(merged(norms)) / scale,
            total_across(subtrees, topology.pipeline.size),
            next(filter(None, samples), None),
            min(filter(None, faults), default=None),
        )

    def accept(self, step: int, batch: Sequence[MicroBatch], totals: Totals) -> bool:
        """Whether to update. An overflow is skipped where the loss is scaled, and otherwise it ends the run.

        On a GPU the check makes the host wait. So where it could only end the run, `History.catch_up` makes it later.
        """
        config, loss_scale = self.state.plan.config, self.state.loss_scale
        later = self.state.topology.device != CPU and not (loss_scale.tolerates_overflow or config.log.check_finite)
        finite = later or is_finite(totals.gradient_norm, totals.sums)
        loss_scale.update(not finite)
        patient = loss_scale.tolerates_overflow and loss_scale.skips_in_a_row < config.precision.max_skips
        if totals.fault is None and (finite or patient):
            return finite

        fault = totals.fault or self.forward_backward(step, batch, inspect=True).fault
        where = fault or "each micro-batch is finite, but the sum of their gradients or statistics is not"
        if totals.fault is None and loss_scale.tolerates_overflow:
            what = f"{loss_scale.skips_in_a_row} updates in a row overflowed"
            raise RunError(f"step {step + 1}: {what}, the last at loss scale {totals.loss_scale:g}; {where}")
        raise RunError(f"step {step + 1}: the run has met a NaN or an infinity; {where}")

    def update(self, step: int, totals: Totals) -> tuple[Cut | None, Regrown | None]:
        """Move the weights, the batch norms' statistics and their average. Then cut and regrow, where those are due."""
        state, pipeline, gradients = self.state, self.state.pipeline, totals.gradients
        factor = clip_factor(totals.gradient_norm, state.plan.config.optimizer.clip_norm) / totals.loss_scale
        if gradients and isinstance(factor, Tensor):
            torch._foreach_mul_(list(gradients.values()), factor.float())
        elif gradients and factor != 1:
            torch._foreach_mul_(list(gradients.values()), factor)
        due = self._regrowth.due(step)
        # The optimiser may overwrite its gradients, and a rule may want them.
        moving = [name for name in pipeline.layers if values_name(name) in gradients] if due else []
        kept = {name: gradients[values_name(name)].clone() for name in moving}

        state.optimizer.step(gradients, step, state.plan.rate(step))
        if pipeline.ownership.owners is not None:
            with pipeline.stopwatch("communication"):
                share_updates(pipeline.parameters, pipeline.ownership.owners, state.topology.replicas)
        pipeline.network.norms.apply(totals.sums)
        if state.ema:
            state.ema.update()
        cut = self.cut(step, kept)  # first, or it would take the grown weights, which are 0
        if not due:
            return cut, None
        with pipeline.stopwatch("regrowth"), state.optimizer.on_device(map(values_name, pipeline.layers)):
            for layer in pipeline.layers.values() if state.topology.device == CPU else ():
                layer._planned = None  # the kernels' indexes are about to go stale, and their memory serves as scratch
            with returning_freed_memory():
                return cut, self._regrow(step, kept, totals.loss_scale)

    def cut(self, step: int, gradients: dict[str, Tensor]) -> Cut | None:
        """Shrink the layers that are denser than the pruning schedule, and their entries in `gradients`."""
        started, state, pruning = time.perf_counter(), self.state, self.state.plan.pruning
        if not (pruning and pruning.due(step + 1)):
            return None
        with state.pipeline.stopwatch("regrowth"):
            before = state.block_counts()
            kept = pruning.kept(state.pipeline.layers, step + 1, state.topology.pipeline)
            state.resize(kept)
            gradients |= {name: gradients[name][kept[name]] for name in gradients.keys() & kept.keys()}
            after = state.block_counts()
        if after == before:
            return None
        grids, network = {name: target.grid for name, target in pruning.targets.items()}, state.plan.network
        weights = sum(after[name] * grid.block_area for name, grid in grids.items())
        return Cut(
            density=weights / sum(grid.size * grid.block_area for grid in grids.values()),
            layers={name: after[name] / grid.size for name, grid in grids.items()},
            flops=network.flops(before) - network.flops(after),
            seconds=time.perf_counter() - started,
        )

    def _regrow(self, step: int, gradients: Mapping[str, Tensor], scale: float) -> Regrown | None:
        started, state, owners = time.perf_counter(), self.state, self.state.pipeline.ownership.owners
        if owners is not None:
            owners = {name: owners[values_name(name)] for name in state.pipeline.layers if values_name(name) in owners}
        moves = self._regrowth.propose(
            step, gradients, lambda layer: state.optimizer.per_weight(values_name(layer)), scale=scale, owners=owners
        )
        sizes = None if moves is None else {name: (move.moved, move.active) for name, move in moves.items()}
        by_process = state.topology.pipeline.all_gather_object(sizes)
        if moves is None or None in by_process:  # one stage's scores are not finite, so no stage moves
            return None
        self._regrowth.apply(moves, state.per_weight)
        for name, move in moves.items():
            grown = torch.searchsorted(state.pipeline.layers[name].positions, move.grown)
            state.optimizer.start_grown(values_name(name), grown)
        if not (layers := merged(filter(None, by_process))):
            return None
        moved, active = map(sum, zip(*layers.values(), strict=True))
        shares = {name: layers[name][0] / layers[name][1] for name in state.plan.network.sparse if name in layers}
        return Regrown(moved / active, state.plan.regrowth.factor(step + 1), time.perf_counter() - started, shares)
