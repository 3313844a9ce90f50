"""Scoring a model as it is shipped: in one process on the CPU, by the path that serves it."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from regrow.base.numbers import CPU, read
from regrow.base.task import Task
from regrow.config.schema import Config
from regrow.model.blocks import blocks_of, evaluating, one_block, widen
from regrow.model.metric_sums import MetricSums, add, items, scores
from regrow.model.objective import Objective, shifts_labels
from regrow.optim.precision import Precision
from regrow.training.evaluation import require_validation, validation_batches


def micro_batches(task: Task, config: Config, most_samples: int | None = None) -> Sequence[int]:
    """Those of the validation data: all, or evenly spaced ones with about so many samples."""
    require_validation(task, config)
    batches = validation_batches(task, config)
    return range(0, batches.steps_per_epoch, -(-batches.samples // most_samples) if most_samples else 1)


def score(task: Task, config: Config, micros: Sequence[int]) -> dict[str, Any]:
    """The count, the loss and the task's metrics."""
    total: MetricSums = reduce(add, sums_of(task, config, micros), {})
    return {"count": items(total)} | task.reported(scores(total))


def sums_of(task: Task, config: Config, micros: Sequence[int]) -> Iterator[MetricSums]:
    # Where the chain of blocks is not the model, the loss expects what the chain gives.
    blocks = one_block(task) if task.check_blocks else blocks_of(task)
    batches, precision = validation_batches(task, config), Precision.of(config.precision, CPU)
    precision.cast_model(task.model)
    objective = None

    def forward(value: Any, micro: int = 0) -> Any:
        for block in blocks:
            value = block.call(value, precision, (config.seed, "val", micro))
        return widen(value)

    for micro in micros:
        batch = batches.fetch(micro, 0)
        with evaluating(task.model, blocks):
            objective = objective or Objective(task, shifts_labels(task, batch, forward))
            output = forward(batch.inputs, micro)
            terms = objective.terms(output, batch.target)
            sums = objective.loss_sums(batch, terms, objective.counts(batch)) | objective.metrics(output, batch.target)
        yield read(sums)
