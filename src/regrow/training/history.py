"""What a step reports, and what a run has measured so far."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from regrow.base.errors import RunError
from regrow.base.numbers import Number, read
from regrow.base.task import Task
from regrow.model.metric_sums import MetricSums, is_finite, items, scores


@dataclass(frozen=True)
class Regrown:
    moved: float
    """The share of the active blocks that moved."""
    factor: float
    seconds: float
    layers: dict[str, float]
    """The share that moved in each layer."""


@dataclass(frozen=True)
class Cut:
    density: float
    """Of the layers that are being pruned, together."""
    seconds: float
    layers: dict[str, float]
    """The density of each."""
    flops: int
    """What it saves on the first micro-batch."""


@dataclass(frozen=True)
class StepRecord:
    """The same on every process, but for the times. On a GPU its numbers stay there until they are read."""

    step: int
    """The steps completed, this one included."""
    samples: int
    sums: MetricSums
    lr: float
    loss_scale: float
    gradient_norm: Number
    skipped: bool
    regrown: Regrown | None
    sample: dict[str, str] | None
    seconds: float
    cut: Cut | None = None

    def metrics(self, task: Task) -> dict[str, float]:
        """The loss is NaN if nothing in the step had a label."""
        found = task.reported(scores(read(self.sums)))
        return {"loss": math.nan, **found, "lr": self.lr, "grad_norm": float(self.gradient_norm)}


@dataclass
class History:
    """Checkpoints hold its fields, so a resumed run logs what an unbroken one would."""

    seconds: float = 0.0
    """Spent in training steps: without start-up, evaluation and saving."""
    elapsed: float = 0.0
    """Since the first step began, with evaluation and saving, but without compiling or the time between resumes."""
    samples: int = 0
    skipped: int = 0
    flops_before_cuts: int = 0
    """The sum of each cut's `flops` times the samples before it, which did not have that saving."""
    window: list[dict[str, Any]] = field(default_factory=list)
    """The `scores`, `items` and `seconds` of the last steps."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.latest: StepRecord | None = None
        self._unread: list[StepRecord] = []
        self._window_size = 0

    def add(self, record: StepRecord, window_size: int, *, on_gpu: bool) -> None:
        """Reading a GPU's numbers makes the host wait, so its steps count only from the next `catch_up`."""
        self.latest, self._window_size = record, window_size
        if on_gpu:
            self._unread.append(record)
        else:
            self._count(record)

    def catch_up(self) -> None:
        records, self._unread = self._unread, []
        for record in _read_back(records) if records else ():
            self._count(record)

    def train(self, task: Task) -> dict[str, float]:
        """The mean of each score over the window, and the standard deviation of the loss."""
        series: dict[str, list[float]] = {}
        for step in self.window:
            for name, value in step["scores"].items():
                series.setdefault(name, []).append(value)
        means = {name: _mean(values) for name, values in series.items()}
        if "loss" not in means:
            return means
        spread = math.sqrt(_mean([(loss - means["loss"]) * (loss - means["loss"]) for loss in series["loss"]]))
        return task.reported(means) | {"loss_std": spread}

    def throughput(self) -> float:
        """Samples or tokens a second, over the window."""
        return sum(step["items"] for step in self.window) / sum(step["seconds"] for step in self.window)

    def was_scored(self, step: int) -> bool:
        return bool(self.evaluations) and self.evaluations[-1]["step"] == step

    def _count(self, record: StepRecord) -> None:
        self.seconds += record.seconds
        self.samples += record.samples
        self.skipped += record.skipped
        self.flops_before_cuts += record.cut.flops * self.samples if record.cut else 0
        self.window.append({"scores": scores(record.sums), "items": items(record.sums), "seconds": record.seconds})
        del self.window[: -self._window_size]


def _read_back(records: Sequence[StepRecord]) -> list[StepRecord]:
    """Wait for a GPU to finish these steps. The host only queued them, so their whole time is shared out evenly."""
    started = time.perf_counter()
    records = read(list(records))
    for record in records:
        if not (record.skipped or is_finite(record.gradient_norm, record.sums)):
            raise RunError(
                f"step {record.step}: the run has met a NaN or an infinity; to learn in which block, run the same "
                "command with --log.check_finite true"
            )
    seconds = (sum(record.seconds for record in records) + time.perf_counter() - started) / len(records)
    return [replace(record, seconds=seconds) for record in records]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
