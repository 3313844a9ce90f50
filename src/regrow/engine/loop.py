"""The training loop. It yields one record a step, and everything else listens."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from regrow.engine.loading import Loader
from regrow.engine.step import Regrown, accept, forward_backward, update
from regrow.engine.tally import items, scores
from regrow.engine.trainer import Trainer


@dataclass(frozen=True)
class StepRecord:
    """The same on every process, but for the times."""

    step: int
    """The steps completed, this one included."""
    scores: dict[str, float]
    items: int
    lr: float
    loss_scale: float
    gradient_norm: float
    skipped: bool
    regrown: Regrown | None
    sample: dict[str, str] | None
    seconds: float


def train_steps(trainer: Trainer, steps: range) -> Iterator[StepRecord]:
    with _loader(trainer, steps) as loader:
        for step in steps:
            started = time.perf_counter()
            batch = loader.at(step)
            totals = forward_backward(trainer, step, batch, inspect=trainer.config.log.check_finite)
            accepted = accept(trainer, step, batch, totals)
            regrown = update(trainer, step, totals) if accepted else None
            totals.gradients.clear()  # or they would stay beside the next step's
            yield StepRecord(
                step=step + 1,
                scores=scores(totals.tally),
                items=items(totals.tally),
                lr=trainer.rate(step),
                loss_scale=totals.loss_scale,
                gradient_norm=totals.gradient_norm,
                skipped=not accepted,
                regrown=regrown,
                sample=totals.sample,
                seconds=time.perf_counter() - started,
            )


def _loader(trainer: Trainer, steps: range) -> Loader:
    if not trainer.pipeline.reads_data:
        return Loader(trainer.batches, lambda _: range(0), steps)
    layout, share = trainer.config.layout, trainer.topology.share
    return Loader(
        trainer.batches, share, steps, workers=layout.workers, prefetch=layout.prefetch, start=layout.worker_start
    )
