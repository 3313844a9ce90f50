"""The one driver of the loop. It decides when to save and when to stop, since every process must agree on both."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from regrow.base.errors import Interrupted, RunError
from regrow.base.numbers import CPU
from regrow.config.lengths import to_seconds
from regrow.distributed.launch.signals import on_stop_signals
from regrow.distributed.writer import Writer
from regrow.model.compiling import seconds_compiling
from regrow.runs.folder import RunFolder, regular_steps
from regrow.training.callbacks.dispatch import Callbacks
from regrow.training.loop import train_steps
from regrow.training.step import Trainer

log = logging.getLogger("regrow")


class _Votes(NamedTuple):
    """Clocks, signals and callbacks differ from process to process, so each reason counts if any process has it."""

    save: bool
    signal: int | None
    stop: str | None
    failure: str | None


class Driver:
    """Every process has one, and only the writer's touches the folder."""

    def __init__(self, trainer: Trainer, callbacks: Callbacks, writer: Writer, folder: RunFolder) -> None:
        self._trainer, self._callbacks, self._writer, self._folder = trainer, callbacks, writer, folder
        self._state, self._config = trainer.state, trainer.state.plan.config
        self._interval = to_seconds(self._config.checkpoint.every or 0)
        self._scores_checkpoints = self._config.eval.checkpoints or self._config.checkpoint.keep == "best"
        self._signals: list[int] = []
        self._saved_at, self._read_at = time.monotonic(), self._clock()

    def run(self, end: int, *, resumed: bool) -> dict[str, Any]:
        """Train until `end` steps are complete or something stops the run, and return its result so far."""
        state, callbacks = self._state, self._callbacks
        saved = (state.step, state.finished) if resumed else None
        with state.plan.network.norms.intercepted(), self._noting_signals():
            callbacks.start()
            self._raise_any_failure()
            self._train(state.step if state.is_complete else end)
            if state.is_complete and not self._vote().failure:
                callbacks.emit("on_last_step")
                self._read_clock()
                state.finished = not self._vote().failure
            if (state.step, state.finished) != saved and (self._config.checkpoint.enabled or not state.finished):
                self._save()
        self._raise_any_failure()

        result = state.result() | (self._judge() if state.finished else {})
        outcome = result | {"out": str(self._folder.path), "finished": state.finished}
        callbacks.end(outcome)
        failure = self._vote().failure
        # After a failure a resume calls `on_end` again. Without checkpoints, only the result can keep the run's work.
        if state.finished and not (failure and self._config.checkpoint.enabled):
            self._writer.broadcast(lambda: self._folder.write_result(result))
            self._remove_scored(result)
        self._raise_any_failure()
        if number := self._vote().signal:  # even in the last step, or a loop over several runs would go on
            name, then = signal.Signals(number).name, "gives its result" if state.finished else "resumes"
            raise Interrupted(f"stopped by {name} and saved at step {state.step}; the same command {then}")
        log.info("%s at step %d: %s", "Finished" if state.finished else "Stopped", state.step, self._folder.path)
        return outcome

    def _train(self, end: int) -> None:
        """The caller saves the step that this ends on."""
        state = self._state
        on_gpu, self._read_at = state.topology.device != CPU, self._clock()
        with closing(train_steps(self._trainer, end)) as records:
            for record in records:
                state.history.add(record, self._config.log.window, on_gpu=on_gpu)
                self._callbacks.step(record)
                self._read_clock()
                votes = self._vote()
                if state.step == end or votes.signal or votes.stop or votes.failure:
                    break
                if votes.save:
                    self._save()
                elif self._is_best():
                    state.saved_as_best.append(state.step)
                    self._save()

    def _vote(self) -> _Votes:
        state, callbacks = self._state, self._callbacks
        mine = self._is_save_due(), next(iter(self._signals), None), callbacks.stop_reason, callbacks.failure
        everyone = state.topology.world.all_gather_object(mine)
        votes = _Votes(*mine)
        if len(everyone) > 1:
            votes = _Votes._make(next(filter(None, each), None) for each in zip(*everyone, strict=True))
        if votes.stop and not state.is_complete:
            state.stopped_by = votes.stop
        return votes

    def _raise_any_failure(self) -> None:
        if failure := self._vote().failure:
            raise RunError(f"{failure}. No step is lost, and the same command resumes") from self._callbacks.error

    def _is_save_due(self) -> bool:
        section, timeline, step = self._config.checkpoint, self._state.plan.timeline, self._state.step
        every = None if self._interval else section.every
        due = (every, section.start) != (None, None) and timeline.is_due(step, every, section.start)
        if self._interval and time.monotonic() - self._saved_at >= self._interval:
            due |= step >= timeline.steps(section.start or 0)
        return section.enabled and due

    def _is_best(self) -> bool:
        state = self._state
        scored = self._config.checkpoint.enabled and state.history.was_scored(state.step)
        return scored and state.best_step() == state.step

    def _save(self) -> None:
        self._state.callbacks = self._callbacks.state_dict()
        checkpoint, keep = self._state.to_checkpoint(), self._config.checkpoint.keep
        # While updates are being skipped the weights may be past saving, and must not push the good ones out.
        count = None if keep == "best" or self._scores_checkpoints or self._state.loss_scale.skips_in_a_row else keep
        folder = self._writer.collect(
            checkpoint.tensors(), lambda whole: self._folder.save(checkpoint.with_tensors(whole), count)
        )
        log.debug("Saved %s.", folder)
        self._saved_at = time.monotonic()

    def _judge(self) -> dict[str, Any]:
        """The summary of a finished run's evaluations. Its checkpoints are scored first, if that was asked for."""
        history, found = self._state.history, {}
        if self._scores_checkpoints:
            found["checkpoints"] = self._callbacks.validation.score_checkpoints(self._writer, self._folder.path)
            self._read_clock()
        if not (evaluations := history.evaluations + found.get("checkpoints", [])):
            return found
        goal = self._state.plan.goal(evaluations[-1]["val"])
        summary = {"sweep": goal.summary(evaluations)} if len(evaluations) > 1 or goal.target is not None else {}
        return {**found, "time_to_train": history.elapsed, **summary}

    def _remove_scored(self, result: dict[str, Any]) -> None:
        """Checkpoints that waited for their scores go only once the result is written."""
        if (scored := result.get("checkpoints")) and (keep := self._config.checkpoint.keep):
            steps = [each["step"] for each in scored]
            kept = [self._state.plan.goal(scored[-1]["val"]).best_of(scored)["step"]]
            kept += [] if keep == "best" else regular_steps(steps, self._state.saved_as_best, keep)
            self._writer.broadcast(lambda: self._folder.remove_checkpoints(step for step in steps if step not in kept))

    def _read_clock(self) -> None:
        before, self._read_at = self._read_at, self._clock()
        self._state.history.elapsed += self._read_at - before

    def _clock(self) -> float:
        """The clock for `time_to_train`, which stands still while blocks are compiled."""
        return time.monotonic() - (seconds_compiling() if self._config.compute.compile else 0)

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        """A second Ctrl-C stops only a lone process at once, since a launcher may repeat a signal to its processes."""

        def note(number: int) -> None:
            if self._state.topology.world.size == 1 and number == signal.SIGINT and number in self._signals:
                raise KeyboardInterrupt
            self._signals.append(number)

        with on_stop_signals(note):
            yield
