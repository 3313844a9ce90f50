"""The training loop. It yields one record a step, and knows nothing of who listens."""

import time
from collections.abc import Generator

from regrow.data.loading import Loader
from regrow.training.history import StepRecord
from regrow.training.machine import keeping_freed_memory
from regrow.training.step import Trainer


def train_steps(trainer: Trainer, end: int) -> Generator[StepRecord, None, None]:
    """From the state's step, until `end` steps are complete."""
    state = trainer.state
    plan, stopwatch, steps = state.plan, state.pipeline.stopwatch, range(state.step, end)
    share = state.topology.share if state.pipeline.reads_data else lambda _: range(0)
    with Loader(plan.config.layout, plan.batches, share, steps) as loader, keeping_freed_memory():
        for step in steps:
            started = time.perf_counter()
            with stopwatch.timing_a_step():
                with stopwatch("data"):
                    batch = loader.at(step)
                    state.provenance.note(step, batch)
                totals = trainer.forward_backward(step, batch)
                accepted = trainer.accept(step, batch, totals)
                with stopwatch("update"):
                    cut, regrown = trainer.update(step, totals) if accepted else (trainer.cut(step, {}), None)
                totals.gradients.clear()  # or they would stay beside the next step's
            state.step = step + 1
            yield StepRecord(
                step=state.step,
                samples=sum(plan.batches.micro_rows(step)),
                sums={key: value for key, value in totals.sums.items() if key[0] != "statistics"},
                lr=plan.rate(step),
                loss_scale=totals.loss_scale,
                gradient_norm=totals.gradient_norm,
                skipped=not accepted,
                cut=cut,
                regrown=regrown,
                sample=totals.sample,
                seconds=time.perf_counter() - started,
            )
