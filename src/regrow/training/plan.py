"""What follows from a task and a config before the first step. Every process works out the same."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from regrow.base.errors import InputError
from regrow.base.task import Task
from regrow.config.lengths import Timeline
from regrow.config.schema import Config
from regrow.config.sparsity import SparsitySection
from regrow.data.batches import Batches, training_batches
from regrow.distributed.topology import Topology
from regrow.model.network import Network, prepare, with_teacher
from regrow.optim.schedules import rate_schedule
from regrow.sparse.pruning.schedule import PruningSchedule
from regrow.sparse.regrowth.schedule import RegrowthSchedule
from regrow.sparse.stored import Descriptions
from regrow.training.evaluation import validation_batches
from regrow.training.goal import Goal
from regrow.training.machine import returning_freed_memory
from regrow.training.ownership import Ownership, assign_ownership


@dataclass(frozen=True)
class Plan:
    config: Config
    batches: Batches
    val_batches: Batches | None
    """None if the run does not validate."""
    timeline: Timeline
    network: Network
    ownership: Ownership
    rate: Callable[[int], float]
    regrowth: RegrowthSchedule
    pruning: PruningSchedule | None

    @property
    def last_cut(self) -> int:
        """The number of steps after which the layers have their final sizes."""
        return self.pruning.end if self.pruning else 0

    def goal(self, val: Mapping[str, float]) -> Goal:
        """The metric that judges the run. `val` is any evaluation's scores, even from before `eval.metric` was set."""
        section = self.config.eval
        return Goal.of(section, self.network.task.score, {section.metric or "loss": math.nan, **val}, self.last_cut)


def make_plan(
    task: Task,
    config: Config,
    topology: Topology,
    stored: Descriptions | None = None,
    *,
    resumed: bool = False,
    calibrate: bool = True,
    teacher: Task | None = None,
    dry: bool = False,
) -> Plan:
    """Refuses what would go wrong later. `stored` describes the sparse layers of a checkpoint that will be loaded.

    A `dry` plan is only looked at, so no deferred weights are kept for it.
    """
    batches, timeline = training_batches(task, config)
    with returning_freed_memory():
        network = prepare(
            task, config, batches, timeline, topology.device, stored, resumed=resumed, calibrate=calibrate, dry=dry
        )
        if teacher:
            network = with_teacher(network, teacher, config, batches, timeline.total_steps / timeline.steps_per_epoch)
    ownership = assign_ownership(network, config, topology.replicas.size, len(batches.micro_rows(0)))
    if not ownership.uses:
        raise InputError("the model has no parameter to train; check optimizer.freeze and `requires_grad`")
    rate = rate_schedule(config.schedule, config.optimizer, timeline, config.batch.size)
    sparsity, total = config.sparsity or SparsitySection(), max(timeline.total_steps, 1)
    every, delay = max(timeline.steps(sparsity.every), 1), timeline.steps(sparsity.delay)
    regrowth = RegrowthSchedule(total, every, sparsity.ratio, sparsity.until, delay, sparsity.phase, sparsity.period)
    pruning = PruningSchedule(network.targets, total, every, sparsity.prune_until) if network.targets else None
    return Plan(config, batches, _val_batches(task, config), timeline, network, ownership, rate, regrowth, pruning)


def _val_batches(task: Task, config: Config) -> Batches | None:
    if task.val is not None and config.eval.enabled:
        return validation_batches(task, config)
    needs = {f"eval.{key}": getattr(config.eval, key) for key in ("stop", "patience", "checkpoints")}
    for setting, wanted in (needs | {"checkpoint.keep: best": config.checkpoint.keep == "best"}).items():
        if wanted:
            raise InputError(f"{setting} needs {'eval.enabled' if task.val is not None else 'validation data'}")
    return None
