"""A training run as each of its processes goes through it."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from regrow.base.errors import InputError, Interrupted
from regrow.base.seeding import keeping_generators
from regrow.base.task import Task
from regrow.config.schema import Config
from regrow.data.batches import training_batches
from regrow.distributed.launch.signals import on_stop_signals
from regrow.distributed.topology import Topology
from regrow.distributed.writer import Writer
from regrow.jobs.train.start import (
    Start,
    default_out,
    find_start,
    require_agreement,
    shared_settings,
    warn_of_unlike_hosts,
)
from regrow.model.network import prepare
from regrow.runs import mlperf
from regrow.runs.digests import tensor_digests
from regrow.runs.folder import RunFolder, newest_step
from regrow.runs.trackers import require_installed
from regrow.sparse.stored import Descriptions
from regrow.tasks.building import computing, rule_of, task_of, user_code
from regrow.tasks.recipes import Objects, Recipe
from regrow.training.callbacks.metrics import Recorder
from regrow.training.callbacks.profile import Profiler
from regrow.training.callbacks.validation import Validator
from regrow.training.console import showing_progress, speaking
from regrow.training.evaluation import validation_batches
from regrow.training.history import History
from regrow.training.loop import train_steps
from regrow.training.ownership import assign_ownership
from regrow.training.provenance import Provenance
from regrow.training.state import load_tensors
from regrow.training.summary import announce
from regrow.training.trainer import Trainer, assemble

log = logging.getLogger("regrow")


def train_here(
    recipe: Recipe, stop_at: int | None, source: Path | None, accept_changes: bool, topology: Topology
) -> dict[str, Any]:
    world, given = topology.world, recipe.config
    settings = shared_settings(given) | {"--stop-at": stop_at, "--out": "given" if given.out else "left out"}
    require_agreement(world, "settings", settings, "give every host the same recipe and flags")
    folder = RunFolder(given.out or Writer(world, 0).does(lambda: default_out(recipe, source)))
    saved = newest_step(folder.path)
    writer = Writer.elect(world, -1 if saved is None else saved)

    with ExitStack() as stack, keeping_generators(), torch.enable_grad():
        console = stack.enter_context(speaking(given.log, aloud=writer.here))
        start = writer.does(lambda: find_start(given, stack.enter_context(folder), source), Start.without_tensors)
        config = start.settle(given, topology)
        if not start.result:
            writer.does(lambda: require_installed(config.log.trackers))
            topology = stack.enter_context(computing(config, topology))
        task = task_of(config, start.checkpoint, recipe.objects)
        provenance = Provenance(task, config, topology, user_code(config, recipe.objects), start.origin)
        require_agreement(world, "data", provenance.data, "give every host the same files")
        require_agreement(world, "code", provenance.code, "give every host the same files")
        if recorded := start.record():
            provenance.resume(recorded, start.step, run=str(folder.path), accept_changes=accept_changes)
        else:
            provenance.begin(start.step)
        if start.result:
            log.info("%s has finished already.", folder.path)
            return start.result | {"out": str(folder.path), "finished": True}

        trainer = make_trainer(config, task, topology, recipe.objects, start.sparse_layers(config))
        recorder = Recorder(trainer, writer, folder, History(), make_validator(trainer), provenance)
        if recorder.validator:
            recorder.validator.check_metric()
        first = _go_to(start, recorder)
        start = start.without_tensors()
        if config.log.mlperf and writer.here:
            stack.enter_context(recorder.events.writing(folder.path))
        if writer.here:
            stack.enter_context(recorder.trackers.tracking(config.log.trackers, folder.path, first, config.plain()))

        total = trainer.timeline.total_steps
        steps = range(first, first if recorder.is_last(first) else total if stop_at is None else min(stop_at, total))
        with trainer.network.norms.intercepted(), _noting_signals(alone=world.size == 1) as signals:
            step = _listen(recorder, steps, signals, console)
        if not steps and not start.resumed:
            recorder.save(step)
        finished = recorder.is_last(step)
        result = recorder.finish(step) if finished else recorder.result(step)
        log.info("%s at step %d: %s", "Finished" if finished else "Stopped", step, folder.path)
        return result | {"out": str(folder.path), "finished": finished}


def make_trainer(
    config: Config, task: Task, topology: Topology, objects: Objects, stored: Descriptions | None = None
) -> Trainer:
    rule = rule_of(config, objects)
    if config.log.mlperf:
        mlperf.library()
    batches, timeline = training_batches(task, config)
    network = prepare(task, config, batches, timeline, topology.device, stored)
    if topology.world.size > 1:
        hint = "have the task draw only from the global generators, which are seeded, and load the same files"
        require_agreement(topology.world, "starting weights", tensor_digests(task.model.state_dict()), hint)
        warn_of_unlike_hosts(topology.world, config.compute)
    ownership = assign_ownership(network, config, topology.replicas.size, len(batches.micro_rows(0)))
    announce(config, network, topology, ownership, batches, timeline)
    return assemble(config, network, topology, ownership, batches, timeline, rule)


def make_validator(trainer: Trainer) -> Validator | None:
    task, config = trainer.network.task, trainer.config
    if task.val is not None and config.eval.enabled:
        return Validator(trainer, validation_batches(task, config))
    needs = {"eval.stop": config.eval.stop, "eval.checkpoints": config.eval.checkpoints}
    for setting, wanted in (needs | {"checkpoint.keep: best": config.checkpoint.keep == "best"}).items():
        if wanted:
            raise InputError(f"{setting} needs {'eval.enabled' if task.val is not None else 'validation data'}")
    return None


def _go_to(start: Start, recorder: Recorder) -> int:
    """Load what there is to load, and return the step to go on from. Only then is the folder written to."""
    trainer, writer, folder, checkpoint = recorder.trainer, recorder.writer, recorder.folder, start.checkpoint
    step, total = checkpoint.step if checkpoint else 0, trainer.timeline.total_steps
    if checkpoint:
        if step >= total and not start.resumed:
            raise InputError(
                f"{checkpoint.path} is at step {step}, and this recipe ends at step {total}; a run from it goes on "
                "from its step, so raise train.steps or train.epochs"
            )
        trainer.updater.load_state_dict(load_tensors(trainer.pipeline, writer, checkpoint, trainer.updated))
        trainer.loss_scale.load_state_dict(checkpoint.state["loss_scale"])
        if start.resumed:
            recorder.journal = History(**checkpoint.state["journal"])
            recorder.saved_as_best = checkpoint.state.get("saved_as_best", [])
        log.info("%s step %d, from %s.", "Resuming at" if start.resumed else "Starting at", step, checkpoint.path)
    writer.does(lambda: folder.rewind(step))
    writer.does(lambda: folder.write_config(trainer.config.plain()))
    if not start.resumed:
        recorder.save_pattern(step)
    return step


def _listen(recorder: Recorder, steps: range, signals: list[int], console: Console) -> int:
    """Train through `steps`, or until the run is complete, and return the step that it has come to."""
    trainer, journal = recorder.trainer, recorder.journal
    total, extras = trainer.timeline.total_steps, trainer.network.task._extras

    def status() -> str:
        if not journal.window:
            return "starting"
        loss = journal.train(extras).get("loss")
        return f"loss {'-' if loss is None else f'{loss:.4f}'}  {journal.throughput():,.0f} {extras.unit}/s"

    step, stopped_by = steps.start, None
    profiler = Profiler(trainer.pipeline.stopwatch, recorder.writer, recorder.folder, steps)
    recorder.begin(step)
    shown = trainer.config.log.progress and recorder.writer.here
    with (
        closing(train_steps(trainer, steps, recorder.provenance)) as untimed,
        closing(profiler.timed(untimed) if trainer.config.log.profile else untimed) as records,
        showing_progress(console, steps, total, status, enabled=shown) as advance,
    ):
        for record in records:
            step = record.step
            recorder.record(record)
            advance(step)
            # Clocks and signals differ from process to process, so all must hear of them at the same step.
            due, heard = zip(
                *trainer.topology.world.all_gather_object((recorder.wants_checkpoint(step), signals[:1])), strict=True
            )
            complete, paused = recorder.is_last(step), step == steps.stop
            stopped_by = None if complete or paused else next((numbers[0] for numbers in heard if numbers), None)
            if any(due) or stopped_by or (paused and not complete):
                recorder.save(step)
            else:
                recorder.save_if_best(step)
            if complete or stopped_by:
                break
    profiler.report()
    if stopped_by:
        name = signal.Signals(stopped_by).name
        raise Interrupted(f"stopped by {name} and saved at step {step}; the same command resumes")
    return step


@contextmanager
def _noting_signals(*, alone: bool) -> Iterator[list[int]]:
    """A launcher may pass on a signal that its processes also got, so only one on its own heeds a second Ctrl-C."""
    signals: list[int] = []

    def note(number: int) -> None:
        if alone and number == signal.SIGINT and number in signals:
            raise KeyboardInterrupt
        signals.append(number)

    with on_stop_signals(note):
        yield signals
