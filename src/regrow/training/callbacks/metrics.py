"""What a run reports as it goes: `metrics.jsonl`, its patterns, the same figures to the trackers, and its progress."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from rich.console import Console

from regrow.base.callback import Callback, Event
from regrow.distributed.writer import Writer
from regrow.runs.folder import RunFolder
from regrow.runs.trackers import Trackers
from regrow.runs.trackers.entry import Entry
from regrow.training.console import showing_progress
from regrow.training.history import StepRecord
from regrow.training.machine import peak_memory
from regrow.training.state import TrainState
from regrow.training.step import Trainer

log = logging.getLogger("regrow")


class MetricsLog(Callback):
    """Writes `metrics.jsonl`. `written` holds the latest step's lines, merged into one."""

    def __init__(self, state: TrainState, writer: Writer, folder: RunFolder) -> None:
        self._state, self._writer, self._folder, self._section = state, writer, folder, state.plan.config.log
        self.written: dict[str, Any] = {}

    def on_step(self, event: Event) -> None:
        record, timeline, self.written = self._state.history.latest, self._state.plan.timeline, {}
        assert record is not None
        if record.skipped:
            log.debug("Step %d overflowed at loss scale %g, and its update is skipped.", event.step, record.loss_scale)
        if event.step == timeline.total_steps or timeline.is_due(event.step, self._section.every, self._section.start):
            self._write_training(record)
        if record.sample:
            log.info("Step %d, target:     %r", event.step, record.sample["target"])
            log.info("Step %d, prediction: %r", event.step, record.sample["prediction"])
        if cut := record.cut:
            log.debug("Step %d: cut to a density of %.4g.", event.step, cut.density)
            self._write({"cut": {"density": cut.density, "seconds": cut.seconds, "layers": cut.layers}})
        if record.regrown:
            log.debug("Step %d: %.1f%% of the connections moved.", event.step, 100 * record.regrown.moved)
            self._write({"regrowth": asdict(record.regrown)})

    def on_eval(self, event: Event) -> None:
        self._write(self._state.history.evaluations[-1])

    def on_last_step(self, event: Event) -> None:
        if (record := self._state.history.latest) and "train" not in self.written:
            self._write_training(record)

    def _write_training(self, record: StepRecord) -> None:
        state, history, task = self._state, self._state.history, self._state.plan.network.task
        history.catch_up()
        if not self._section.metrics:
            return
        line = {
            "epoch": record.step / state.plan.timeline.steps_per_epoch,
            "train": history.train(task),
            "lr": record.lr,
            "grad_norm": float(record.gradient_norm),
            f"{task.unit}_per_second": history.throughput(),
            **peak_memory(state.topology),
        }
        if state.loss_scale.tolerates_overflow:
            line |= {"loss_scale": record.loss_scale, "skipped": history.skipped}
        self._write(line)

    def _write(self, line: Mapping[str, Any]) -> None:
        self._state.history.catch_up()
        line = {"step": self._state.step, "seconds": self._state.history.seconds, **line}
        if self._writer.here and self._section.metrics:
            self._folder.log(line)
        self.written |= line


class PatternLog(Callback):
    """Saves the sparse layers' positions at the start, and after every regrowth or cut."""

    def __init__(self, state: TrainState, writer: Writer, folder: RunFolder) -> None:
        self._state, self._writer, self._folder = state, writer, folder

    def on_start(self, event: Event) -> None:
        if not self._state.history.samples:
            self.on_regrowth(event)

    def on_step(self, event: Event) -> None:
        if (record := self._state.history.latest) and record.cut and not record.regrown:
            self.on_regrowth(event)

    def on_regrowth(self, event: Event) -> None:
        layers = {} if self._state.topology.replicas.rank else self._state.pipeline.layers
        mine, described = {name: layer.positions for name, layer in layers.items()}, self._state.sparse_layers()
        self._writer.collect(mine, lambda positions: self._folder.save_pattern(event.step, positions, described))


class Tracking(Callback):
    """Gives TensorBoard and W&B all of a step at once, so it comes after the callbacks that write."""

    def __init__(
        self, trainer: Trainer, metrics: MetricsLog, writer: Writer, folder: RunFolder, stack: ExitStack
    ) -> None:
        self._trainer, self._metrics, self._writer, self._trackers = trainer, metrics, writer, Trackers()
        self._sent: set[str] = set()
        state, config = trainer.state, trainer.state.plan.config
        if writer.here:
            stack.enter_context(self._trackers.tracking(config.log.trackers, folder.path, state.step, config.plain()))

    def on_step(self, event: Event) -> None:
        written, record = self._metrics.written, self._trainer.state.history.latest
        histograms, sample = self._trainer.histograms.collect(self._writer), record.sample if record else None
        if written or histograms or sample:
            self._trackers.write(Entry.of(event.step, written, histograms, sample))
        self._sent = set(written)

    def on_last_step(self, event: Event) -> None:
        """A run that is stopped early is scored only after that step's `on_step`."""
        if late := {key: value for key, value in self._metrics.written.items() if key not in self._sent}:
            self._trackers.write(Entry.of(event.step, late, {}, None))

    def on_end(self, event: Event) -> None:
        if event.result["finished"]:
            self._trackers.conclude({key: value for key, value in event.result.items() if key != "finished"})


class Progress(Callback):
    """Shows on stderr how far the run has come."""

    def __init__(self, state: TrainState, console: Console, steps: range, stack: ExitStack) -> None:
        self._state, self._shown = state, stack.enter_context(ExitStack())
        bar = showing_progress(console, steps, state.plan.timeline.total_steps, self._status, enabled=True)
        self._advance = self._shown.enter_context(bar)

    def on_step(self, event: Event) -> None:
        self._advance(event.step)

    def on_end(self, event: Event) -> None:
        self._shown.close()

    def _status(self) -> str:
        history, task = self._state.history, self._state.plan.network.task
        if not history.window:
            return "starting"
        loss = history.train(task).get("loss")
        return f"loss {'-' if loss is None else f'{loss:.4f}'}  {history.throughput():,.0f} {task.unit}/s"
