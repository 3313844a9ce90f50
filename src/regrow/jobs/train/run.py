"""What each process of `regrow train` does: a run, or a part of one on its own, which writes no folder."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from regrow.base.deferred import load, tensors_of
from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.seeding import keeping_generators
from regrow.data.batches import training_batches
from regrow.data.loading import Loader
from regrow.distributed.topology import Topology, require_agreement
from regrow.distributed.writer import Writer
from regrow.jobs.train.start import Start, default_out, find_start, preview_start, shared_settings, warn_of_unlike_hosts
from regrow.model.compiling import compiler_cache
from regrow.runs.digests import model_digests
from regrow.runs.folder import RunFolder, newest_step
from regrow.runs.trackers import require_installed
from regrow.tasks.building import (
    callbacks_of,
    deferred_task_of,
    optimizer_of,
    rule_of,
    teacher_of,
    user_code,
    with_fixed_seed,
)
from regrow.tasks.recipes import Recipe
from regrow.training.callbacks import mlperf
from regrow.training.callbacks.dispatch import Callbacks
from regrow.training.callbacks.validation import check_metric, try_validation
from regrow.training.console import showing_progress, speaking
from regrow.training.device import computing, require_gpus
from regrow.training.driver import Driver
from regrow.training.machine import returning_freed_memory
from regrow.training.plan import Plan, make_plan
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
    callbacks: Sequence[object],
    accept_changes: bool,
    stop_at: int | None = None,
    source: Path | None = None,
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

        task = deferred_task_of(config, start.checkpoint, recipe.objects)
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

        listeners = callbacks_of(config, recipe.objects, callbacks)
        teacher = teacher_of(config, task, recipe.objects)
        plan = make_plan(
            task,
            config,
            topology,
            start.sparse_layers(config),
            resumed=start.resumed,
            calibrate=not start.checkpoint,
            teacher=teacher,
        )
        if plan.network.teacher:
            provenance.note_teacher(plan.network.teacher.checksum, recorded, accept_changes=accept_changes)
        if world.size > 1:
            hint = "have the task draw only from the global generators, which are seeded, and load the same files"
            if not start.checkpoint:  # whose weights all get from the writer
                with returning_freed_memory():
                    require_agreement(world, "starting weights", model_digests(task.model), hint)
            warn_of_unlike_hosts(world, config.compute)
        announce(plan, topology)
        trainer = make_trainer(recipe, plan, topology, provenance)
        state = trainer.state
        check_metric(state)
        if start.checkpoint:
            state.restore(start.checkpoint, writer, resumed=start.resumed)
            verb = "Resuming" if start.resumed else "Starting"
            log.info("%s at step %d, from %s.", verb, state.step, start.checkpoint.path)
            start = start.without_tensors()

        writer.broadcast(lambda: folder.rewind(state.step))
        writer.broadcast(lambda: folder.write_config(config.plain()))
        total = plan.timeline.total_steps
        steps = range(state.step, total if stop_at is None else min(stop_at, total))
        listening = Callbacks(trainer, listeners, writer, folder, console, steps, stack)
        return Driver(trainer, listening, writer, folder).run(steps.stop, resumed=start.resumed)


def make_trainer(recipe: Recipe, plan: Plan, topology: Topology, provenance: Provenance | None = None) -> Trainer:
    """With the recipe's optimiser and regrowth rule. It frees the weights of other processes' stages."""
    config, objects = plan.config, recipe.objects
    provenance = provenance or Provenance(plan.network.task, config, topology)
    for block, process in zip(plan.network.blocks, plan.ownership.block_processes, strict=True):
        # A user's optimiser may read its weights when it is made.
        if plan.network.holding and process == topology.pipeline.rank:
            load(tensors_of(block.module))
    return Trainer(TrainState(plan, topology, provenance, optimizer_of(config, objects)), rule_of(config, objects))


def check_layout(recipe: Recipe, alone: Topology, *, source: Path | None, writes_run: bool) -> None:
    """Refuse a layout that cannot work, before its processes start. Warnings are left to the run."""
    given, replicas = recipe.config, Group(0, recipe.config.layout.replicas or 1)
    with speaking(given.log, aloud=False), ExitStack() as stack:
        start = preview_start(recipe, source) if writes_run else None
        config = start.settle(given, Topology(replicas=replicas)) if start else with_fixed_seed(given)
        if not (start and start.result):  # a finished run only gives its result, on any machine
            require_gpus(config)
            alone = stack.enter_context(computing(config, alone))
        task = deferred_task_of(config, start.checkpoint if start else None, recipe.objects)
        stored, resumed = (start.sparse_layers(config), start.resumed) if start else (None, False)
        plan = make_plan(
            task, config, replace(alone, replicas=replicas), stored, resumed=resumed, calibrate=False, dry=True
        )
        plan.network.norms.refuse_synchronised()


def load_only(recipe: Recipe, topology: Topology, *, stop_at: int | None) -> dict[str, Any]:
    """Fetch the batches of the first epoch, or of `stop_at` steps, as a run would. Nothing is trained or written."""
    config, layout = with_fixed_seed(recipe.config), recipe.config.layout
    with speaking(config.log, aloud=topology.world.rank == 0) as console, keeping_generators():
        batches, timeline = training_batches(deferred_task_of(config, None, recipe.objects), config)
        steps = range(min(stop_at or timeline.steps_per_epoch, timeline.total_steps))
        shown = config.log.progress and topology.world.rank == 0
        mine = steps if topology.pipeline.rank == 0 else range(0)
        topology.world.all_gather_object(None)  # so that the clocks start together
        started = time.perf_counter()
        with (
            Loader(layout, batches, topology.share, mine) as loader,
            showing_progress(console, steps, len(steps), lambda: "loading only", enabled=shown) as advance,
        ):
            for step in mine:
                loader.at(step)
                advance(step + 1)
        seconds = max(topology.world.all_gather_object(time.perf_counter() - started))
    samples = sum(sum(batches.micro_rows(step)) for step in steps)
    return {"steps": len(steps), "samples": samples, "seconds": seconds, "samples_per_second": samples / seconds}


def compile_only(recipe: Recipe, topology: Topology) -> dict[str, Any]:
    """Go through a full and a short batch, in training and in evaluation. No run is written."""
    config, started = with_fixed_seed(recipe.config), time.perf_counter()
    if not config.compute.compile:
        raise InputError("--compile-only has nothing to compile; give --compute.compile true as well")
    with (
        speaking(config.log, aloud=topology.world.rank == 0),
        keeping_generators(),
        torch.enable_grad(),
        computing(config, topology) as topology,
    ):
        task = deferred_task_of(config, None, recipe.objects)
        plan = make_plan(task, config, topology, calibrate=False, teacher=teacher_of(config, task, recipe.objects))
        announce(plan, topology)
        trainer, batches = make_trainer(recipe, plan, topology), plan.batches
        with plan.network.norms.intercepted():
            for step in (0, batches.steps_per_epoch - 1):
                trainer.forward_backward(step, batches.fetch_many(step, topology.share(len(batches.micro_rows(step)))))
            if plan.val_batches:
                try_validation(trainer.state)
        return {"cache": str(compiler_cache(config)), "seconds": time.perf_counter() - started}
