"""What a run has measured so far, and the lines of metrics that follow from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from regrow.base.task import Extras
from regrow.model.metric_sums import items, scores
from regrow.training.evaluation import derived
from regrow.training.loop import StepRecord


@dataclass
class History:
    """It is saved in checkpoints as it stands, so a resumed run logs what an unbroken one would."""

    seconds: float = 0.0
    """Spent in training steps: without start-up, evaluation and saving."""
    elapsed: float = 0.0
    """Since the first step began, with evaluation and saving, but without the time that the run stood still."""
    samples: int = 0
    skipped: int = 0
    window: list[dict[str, Any]] = field(default_factory=list)
    """The `scores`, `items` and `seconds` of the last steps."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)

    def add(self, record: StepRecord, samples: int, window: int) -> None:
        self.seconds += record.seconds
        self.samples += samples
        self.skipped += record.skipped
        self.window.append({"scores": scores(record.tally), "items": items(record.tally), "seconds": record.seconds})
        del self.window[:-window]

    def train(self, extras: Extras) -> dict[str, float]:
        """The mean of each score over the window, and the standard deviation of the loss."""
        series: dict[str, list[float]] = {}
        for step in self.window:
            for name, value in step["scores"].items():
                series.setdefault(name, []).append(value)
        means = {name: _mean(values) for name, values in series.items()}
        if "loss" not in means:
            return means
        spread = math.sqrt(_mean([(loss - means["loss"]) * (loss - means["loss"]) for loss in series["loss"]]))
        return derived(extras, means) | {"loss_std": spread}

    def throughput(self) -> float:
        """Samples or tokens a second, over the window."""
        return sum(step["items"] for step in self.window) / sum(step["seconds"] for step in self.window)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
