"""A run's evaluations, and stopping it by their scores."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from regrow.base.callback import Callback, Event
from regrow.data.batches import Batches
from regrow.distributed.writer import Writer
from regrow.runs.checkpoint import Checkpoint, checkpoints_of, read_trained
from regrow.runs.state_file import Damaged
from regrow.training.evaluation import evaluate, validation_batches
from regrow.training.goal import Goal
from regrow.training.state import TrainState, load_weights

log = logging.getLogger("regrow")


class Validation(Callback):
    """Scores the weights, or their average, and has `announce` tell every callback."""

    def __init__(self, state: TrainState, announce: Callable[[Callable[[], Mapping[str, Any]]], None]) -> None:
        self._state, self._plan, self._announce = state, state.plan, announce

    def on_step(self, event: Event) -> None:
        section, timeline = self._plan.config.eval, self._plan.timeline
        if event.step == timeline.total_steps or timeline.is_due(event.step, section.every, section.start):
            self.on_last_step(event)

    def on_last_step(self, event: Event) -> None:
        history, ema = self._state.history, self._state.ema
        if self._plan.val_batches and not history.was_scored(event.step):
            history.catch_up()
            with ema.applied() if ema else nullcontext():
                history.evaluations.append(evaluation := self._score(event.step, self._plan.val_batches))
            self._announce(lambda: evaluation["val"])

    def score_checkpoints(self, writer: Writer, run: Path) -> list[dict[str, Any]]:
        """The evaluation of each whole checkpoint. The newest is loaded last, and stays in the model."""
        known, found = {evaluation["step"]: evaluation for evaluation in self._state.history.evaluations}, []
        assert self._plan.val_batches
        for step, folder in writer.broadcast(lambda: checkpoints_of(run)).items():
            try:
                checkpoint = writer.broadcast(partial(read_trained, folder), Checkpoint.without_tensors)
            except Damaged as damage:
                log.warning("%s; it is not scored", damage)
                continue
            load_weights(self._state.pipeline, writer, checkpoint)
            found.append(known.get(step) or self._score(step, self._plan.val_batches))
        return found

    def _score(self, step: int, batches: Batches) -> dict[str, Any]:
        val = evaluate(self._state.pipeline, batches, self._plan.config)
        words = (f"{name} {value:{',' if isinstance(value, int) else '.4g'}}" for name, value in val.items())
        log.info("Step %d, validation: %s", step, ", ".join(words))
        return {"step": step, "epoch": step / self._plan.timeline.steps_per_epoch, "val": val}


class EarlyStopping(Callback):
    """Ends the run at `eval.target`, or when `eval.patience` runs out."""

    def __init__(self, state: TrainState) -> None:
        self._state, self._section = state, state.plan.config.eval

    def on_start(self, event: Event) -> None:
        if self._state.history.was_scored(event.step):
            self.on_eval(event)

    def on_eval(self, event: Event) -> None:
        evaluations, section = self._state.history.evaluations, self._section
        goal = self._state.plan.goal(evaluations[-1]["val"])
        if section.stop and goal.is_reached(evaluations[-1]):
            event.stop("eval.target")
        elif section.patience and goal.best_of(evaluations) not in evaluations[-section.patience :]:
            event.stop("eval.patience")


def try_validation(state: TrainState) -> dict[str, Any]:
    """The scores of a few samples: a full micro-batch, and one as short as the last."""
    config, task, whole = state.plan.config, state.plan.network.task, state.plan.val_batches
    assert whole
    count = min(sum(whole.micro_rows(0) + whole.micro_rows(whole.steps_per_epoch - 1)), whole.samples)
    few = replace(task, val=Subset(task.val, range(count)))
    return evaluate(state.pipeline, validation_batches(few, config), config)


def check_metric(state: TrainState) -> None:
    """Refuse an `eval.metric` that is never scored, before the run and not after it."""
    config, whole = state.plan.config, state.plan.val_batches
    if not (whole and config.eval.metric):
        return
    if config.eval.metric not in (val := try_validation(state)):  # a few samples may count nothing for it
        val = evaluate(state.pipeline, whole, config)
    if notice := Goal.of(config.eval, None, val).notice(config.eval):
        log.warning("%s", notice)
