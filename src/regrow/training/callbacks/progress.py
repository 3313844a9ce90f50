"""How far a run has come, on stderr."""

from contextlib import ExitStack

from rich.console import Console

from regrow.base.callback import Callback, Event
from regrow.training.console import showing_progress
from regrow.training.state import TrainState


class Progress(Callback):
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
