"""Listening to a training run."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


class Event:
    """What a callback is told.

    Attributes:
        step: The steps completed.
        model: The model. Under pipeline stages, the tensors of other processes' blocks are empty. After a hook, its
            modules go back to the modes that they had, and its gradients are cleared.
        rank: This process's rank, from 0.
        result: In `on_end`, what `regrow.train` returns.
    """

    def __init__(
        self,
        step: int,
        model: "nn.Module",
        rank: int,
        metrics: Callable[[], Mapping[str, Any]],
        result: Mapping[str, Any] | None = None,
    ) -> None:
        self.step, self.model, self.rank, self.result = step, model, rank, result or {}
        self._metrics = metrics
        self.stop_reason: str | None = None

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Each hook says what they are. On a GPU, reading those of a step makes the host wait for it."""
        return dict(self._metrics())

    def stop(self, reason: str = "") -> None:
        """End the run after this step, in every process. It is scored and saved, and counts as finished.

        The result's `stopped_by` is the `reason`, or else the callback's name.
        """
        self.stop_reason = reason


class Callback:
    """Override the hooks that you need. Every process of a run has its own copy, and calls it at the same steps."""

    def on_start(self, event: Event) -> None:
        """Before the first step, and again after each resume."""

    def on_regrowth(self, event: Event) -> None:
        """Connections have moved. The metrics are the share `moved`, and that in each of the `layers`."""

    def on_step(self, event: Event) -> None:
        """A step is done. The metrics are its `loss`, the task's own, `lr` and `grad_norm`."""

    def on_eval(self, event: Event) -> None:
        """The validation data has been scored. The metrics are its scores, with `train.ema` the average's."""

    def on_last_step(self, event: Event) -> None:
        """The run will take no more steps, and is about to be saved for the last time."""

    def on_end(self, event: Event) -> None:
        """The run has finished, or has been saved and paused. The metrics are its last, with `val_` for validation."""

    def state_dict(self) -> dict[str, Any]:
        """What the callback needs back after a resume, as JSON data. Checkpoints hold that of rank 0."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called before `on_start`, if the run resumes and `state_dict` gave anything."""
