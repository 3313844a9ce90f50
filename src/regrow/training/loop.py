"""The training loop. It yields one record a step, and everything else listens."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from regrow.base.errors import RunError
from regrow.base.numbers import Number, read
from regrow.data.loading import Loader
from regrow.model.metric_sums import MetricSums
from regrow.training.machine import keeping_freed_memory
from regrow.training.provenance import Provenance
from regrow.training.step import Regrown, accept, forward_backward, is_finite, update
from regrow.training.trainer import Trainer


@dataclass(frozen=True)
class StepRecord:
    """The same on every process, but for the times. From a GPU, its numbers are there until `read_back`."""

    step: int
    """The steps completed, this one included."""
    tally: MetricSums
    lr: float
    loss_scale: float
    gradient_norm: Number
    skipped: bool
    regrown: Regrown | None
    sample: dict[str, str] | None
    seconds: float


def train_steps(trainer: Trainer, steps: range, provenance: Provenance) -> Generator[StepRecord, None, None]:
    stopwatch = trainer.pipeline.stopwatch
    with _loader(trainer, steps) as loader, keeping_freed_memory():
        for step in steps:
            started = time.perf_counter()
            with stopwatch("data"):
                batch = loader.at(step)
                provenance.note(step, batch)
            totals = forward_backward(trainer, step, batch, inspect=trainer.config.log.check_finite)
            accepted = accept(trainer, step, batch, totals)
            with stopwatch("update"):
                regrown = update(trainer, step, totals) if accepted else None
            totals.gradients.clear()  # or they would stay beside the next step's
            yield StepRecord(
                step=step + 1,
                tally={key: value for key, value in totals.tally.items() if key[0] != "statistics"},
                lr=trainer.rate(step),
                loss_scale=totals.loss_scale,
                gradient_norm=totals.gradient_norm,
                skipped=not accepted,
                regrown=regrown,
                sample=totals.sample,
                seconds=time.perf_counter() - started,
            )


def read_back(records: Sequence[StepRecord]) -> list[StepRecord]:
    """Wait for a GPU to finish these steps. The host only queued them, so their whole time is shared out evenly."""
    started = time.perf_counter()
    records = read(list(records))
    for record in records:
        if not (record.skipped or is_finite(record.gradient_norm, record.tally)):
            raise RunError(
                f"step {record.step}: the run has met a NaN or an infinity; to learn in which block, run the same "
                "command with --log.check_finite true"
            )
    seconds = (sum(record.seconds for record in records) + time.perf_counter() - started) / len(records)
    return [replace(record, seconds=seconds) for record in records]


def _loader(trainer: Trainer, steps: range) -> Loader:
    if not trainer.pipeline.reads_data:
        return Loader(trainer.batches, lambda _: range(0), steps)
    return Loader.on(trainer.config.layout, trainer.batches, trainer.topology.share, steps)
