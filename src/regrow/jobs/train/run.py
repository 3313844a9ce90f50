"""A training run as each of its processes goes through it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from regrow.base.group import Group
from regrow.base.seeding import keeping_generators
from regrow.distributed.topology import Topology, require_agreement
from regrow.distributed.writer import Writer
from regrow.jobs.train.start import Start, default_out, find_start, preview_start, shared_settings, warn_of_unlike_hosts
from regrow.runs.digests import tensor_digests
from regrow.runs.folder import RunFolder, newest_step
from regrow.runs.trackers import require_installed
from regrow.tasks.building import callbacks_of, optimizer_of, rule_of, task_of, user_code, with_fixed_seed
from regrow.tasks.recipes import Recipe
from regrow.training.callbacks import mlperf
from regrow.training.callbacks.dispatch import Callbacks
from regrow.training.callbacks.validation import check_metric
from regrow.training.console import speaking
from regrow.training.device import computing, require_gpus
from regrow.training.driver import Driver
from regrow.training.plan import make_plan
from regrow.training.provenance import Provenance
from regrow.training.state import TrainState
from regrow.training.step import Trainer
from regrow.training.summary import announce

_SAME_FILES = "give every host the same files"

log = logging.getLogger("regrow")


def run(
    recipe: Recipe,
    topology: Topology,
    *,
    stop_at: int | None,
    source: Path | None,
    accept_changes: bool,
    callbacks: Sequence[object],
) -> dict[str, Any]:
    """Nothing is written to the folder until all that could be refused has been checked."""
    world, given = topology.world, recipe.config
    settings = shared_settings(given) | {"--stop-at": stop_at, "--out": "given" if given.out else "left out"}
    require_agreement(world, "settings", settings, "give every host the same recipe and flags")
    folder = RunFolder(given.out or Writer(world, 0).broadcast(lambda: default_out(recipe, source)))
    saved = newest_step(folder.path)
    writer = Writer.elect(world, -1 if saved is None else saved)

    with ExitStack() as stack, keeping_generators(), torch.enable_grad():
        console = stack.enter_context(speaking(given.log, aloud=writer.here))
        start = writer.broadcast(lambda: find_start(given, stack.enter_context(folder), source), Start.without_tensors)
        config = start.settle(given, topology)
        if not start.result:
            writer.broadcast(lambda: require_installed(config.log.trackers))
            if config.log.mlperf:
                mlperf.library()
            topology = stack.enter_context(computing(config, topology))

        task = task_of(config, start.checkpoint, recipe.objects)
        provenance = Provenance(task, config, topology, user_code(config, recipe.objects), start.origin)
        require_agreement(world, "data", provenance.data, _SAME_FILES)
        require_agreement(world, "code", provenance.code, _SAME_FILES)
        if recorded := start.record():
            provenance.resume(recorded, start.step, run=str(folder.path), accept_changes=accept_changes)
        else:
            provenance.begin(start.step)
        if start.result:
            why = f", stopped by {reason}" if (reason := start.result.get("stopped_by")) else ""
            log.info("%s has finished already%s.", folder.path, why)
            return start.result | {"out": str(folder.path), "finished": True}

        rule, listeners = rule_of(config, recipe.objects), callbacks_of(config, recipe.objects, callbacks)
        plan = make_plan(task, config, topology, start.sparse_layers(config), resumed=start.resumed)
        if world.size > 1:
            hint = "have the task draw only from the global generators, which are seeded, and load the same files"
            require_agreement(world, "starting weights", tensor_digests(task.model.state_dict()), hint)
            warn_of_unlike_hosts(world, config.compute)
        announce(plan, topology)
        state = TrainState(plan, topology, provenance, optimizer_of(config, recipe.objects))
        trainer = Trainer(state, rule)
        check_metric(state)
        if start.checkpoint:
            state.restore(start.checkpoint, writer, resumed=start.resumed)
            log.info(
                "%s at step %d, from %s.",
                "Resuming" if start.resumed else "Starting",
                state.step,
                start.checkpoint.path,
            )
            start = start.without_tensors()

        writer.broadcast(lambda: folder.rewind(state.step))
        writer.broadcast(lambda: folder.write_config(config.plain()))
        total = plan.timeline.total_steps
        steps = range(state.step, total if stop_at is None else min(stop_at, total))
        listening = Callbacks(trainer, listeners, writer, folder, console, steps, stack)
        return Driver(trainer, listening, writer, folder).run(steps.stop, resumed=start.resumed)


def check_layout(recipe: Recipe, alone: Topology, *, source: Path | None, writes_run: bool) -> None:
    """Refuse a layout that cannot work, before its processes start. Warnings are left to the run."""
    given, replicas = recipe.config, Group(0, recipe.config.layout.replicas or 1)
    with speaking(given.log, aloud=False), ExitStack() as stack:
        start = preview_start(recipe, source) if writes_run else None
        config = start.settle(given, Topology(replicas=replicas)) if start else with_fixed_seed(given)
        if not (start and start.result):  # a finished run only gives its result, on any machine
            require_gpus(config)
            alone = stack.enter_context(computing(config, alone))
        task = task_of(config, start.checkpoint if start else None, recipe.objects)
        stored, resumed = (start.sparse_layers(config), start.resumed) if start else (None, False)
        plan = make_plan(task, config, replace(alone, replicas=replicas), stored, resumed=resumed)
        plan.network.norms.refuse_synchronised()
