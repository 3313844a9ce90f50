"""Telling a run's callbacks, ours and the user's, what has happened."""

import json
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from rich.console import Console

from regrow.base.callback import Callback, Event
from regrow.base.seeding import seed_all
from regrow.distributed.writer import Writer
from regrow.model.blocks import keeping_modes
from regrow.runs.folder import RunFolder
from regrow.training.callbacks.metrics import MetricsLog, PatternLog, Progress, Tracking
from regrow.training.callbacks.mlperf import MLPerfLog
from regrow.training.callbacks.profile import Profile
from regrow.training.callbacks.validation import EarlyStopping, Validation
from regrow.training.history import StepRecord
from regrow.training.step import Trainer


class Callbacks:
    """A user's callback may fail or stop in only one process. This notes it, and the driver has all agree on it."""

    def __init__(
        self,
        trainer: Trainer,
        users: Sequence[Callback],
        writer: Writer,
        folder: RunFolder,
        console: Console,
        steps: range,
        stack: ExitStack,
    ) -> None:
        """`steps` are those that the run is about to take, and `stack` closes what our callbacks open."""
        self._state = state = trainer.state
        section = state.plan.config.log
        self.stop_reason: str | None = None
        self.failure: str | None = None
        self.error: BaseException | None = None
        self._users = _by_name(users)
        self.validation, metrics = Validation(state, partial(self.emit, "on_eval")), MetricsLog(state, writer, folder)
        before = [
            Profile(state.pipeline.stopwatch, writer, folder, steps, stack) if section.profile else None,
            metrics,
            PatternLog(state, writer, folder) if section.patterns and state.plan.network.sparse else None,
            MLPerfLog(state, folder.path, stack) if section.mlperf and writer.here else None,
        ]
        after = [
            self.validation,
            EarlyStopping(state),
            Tracking(trainer, metrics, writer, folder, stack) if section.trackers else None,
            Progress(state, console, steps, stack) if section.progress and writer.here else None,
        ]
        self._all: list[tuple[str | None, Callback]] = [(None, ours) for ours in before if ours]
        self._all += [*self._users.items(), *((None, ours) for ours in after if ours)]

    def start(self) -> None:
        for name, callback in self._users.items():
            with self._noting_failure(name, "load_state_dict"):
                if saved := self._state.callbacks.get(name):
                    callback.load_state_dict(saved)
        self.emit("on_start")
        self.state_dict()  # a state that no checkpoint could hold is refused now

    def step(self, record: StepRecord) -> None:
        if record.regrown:
            self.emit("on_regrowth", partial(asdict, record.regrown))
        self.emit("on_step", partial(record.metrics, self._state.plan.network.task))

    def end(self, result: Mapping[str, Any]) -> None:
        val = {f"val_{name}": score for name, score in result.get("val", {}).items()}
        self.emit("on_end", lambda: result["train"] | val, result)

    def emit(
        self, hook: str, metrics: Callable[[], Mapping[str, Any]] = dict, result: Mapping[str, Any] | None = None
    ) -> None:
        state, model = self._state, self._state.plan.network.task.model
        for name, callback in self._all:
            event = Event(state.step, model, state.topology.world.rank, metrics, result)
            if name is None:
                getattr(callback, hook)(event)
            elif not (state.finished and hook == "on_last_step"):  # the checkpoint has what it did before a kill
                seed_all(state.plan.config.seed, "callback", state.step, name, hook)
                # No checkpoint holds modes or gradients, so a hook that left any would make a resumed run differ.
                with self._noting_failure(name, hook), keeping_modes(model), torch.enable_grad():
                    getattr(callback, hook)(event)
                model.zero_grad()
            if event.stop_reason is not None and hook != "on_end":
                self.stop_reason = self.stop_reason or str(event.stop_reason) or name

    def state_dict(self) -> dict[str, Any]:
        """Every process calls it, and gets rank 0's."""
        states = dict(self._state.callbacks)
        for name, callback in self._users.items():
            with self._noting_failure(name, "state_dict"):
                states[name] = json.loads(json.dumps(callback.state_dict()))
        return self._state.topology.world.broadcast({name: state for name, state in states.items() if state})

    @contextmanager
    def _noting_failure(self, name: str, hook: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self.failure:
                frames = traceback.extract_tb(error.__traceback__)
                in_hook = [each for each in frames if each.name == hook and each.filename != __file__]
                place = f", {in_hook[-1].filename}:{in_hook[-1].lineno}" if in_hook else ""
                what = f"{type(error).__name__}: {error}{place}"
                self.failure = f"the callback {name} failed in {hook} at step {self._state.step} ({what})"
                self.error = error


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """The second of a class is named `Class 2`."""
    named, seen = {}, Counter[str]()
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
    return named
