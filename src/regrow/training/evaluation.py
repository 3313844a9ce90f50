"""Scoring the validation data: each sample once, without padding, with the same result on every layout."""

from typing import Any

from regrow.base.errors import InputError
from regrow.base.numbers import read
from regrow.base.task import Task
from regrow.config.schema import Config
from regrow.data.batches import Batches
from regrow.data.loading import Loader
from regrow.model.blocks import evaluating
from regrow.model.metric_sums import MetricSums, items, scores, subtrees_of, total_across
from regrow.training.pipeline import Pass, Pipeline

_IN_FLIGHT = 4  # micro-batches in memory for each stage after the first, which keeps a pipeline mostly full


def require_validation(task: Task, config: Config) -> None:
    if task.val is None:
        raise InputError(f"the task {config.task} has no validation data; give it some, as Task.val or data.val_path")


def validation_batches(task: Task, config: Config) -> Batches:
    """Each step is one micro-batch, so that replicas can share them out as they do a training step's."""
    rows = config.eval.micro or config.batch.micro_size
    return Batches(task.val, task.collate, size=rows, micro=rows, shuffle=False, seed=int(config.seed), purpose="val")


def evaluate(pipeline: Pipeline, batches: Batches, config: Config) -> dict[str, Any]:
    """The count, the loss and the task's metrics. Every process of the run takes part, and gets them."""
    network, layout = pipeline.network, config.layout
    share = pipeline.topology.share(batches.steps_per_epoch)
    to_read = share if pipeline.reads_data else range(0)
    at_a_time = 1 + _IN_FLIGHT * pipeline.last
    sums: dict[int, MetricSums] = {}
    with Loader(layout, batches, range, to_read) as loader, evaluating(network.task.model, network.blocks):
        for start in range(0, len(share), at_a_time):
            micros = share[start : start + at_a_time]
            data = {micro: loader.at(micro)[0] for micro in micros if micro in to_read}
            counts = {micro: network.objective.counts(batch) for micro, batch in data.items()}
            rows = {micro: batches.micro_rows(micro)[0] for micro in micros}
            scoring = Pass(pipeline, (config.seed, "val"), micros, rows, data, counts)
            scoring.run()
            sums |= scoring.sums
    everyone = pipeline.topology.world.all_gather_object(read(subtrees_of(sums, share)))
    total = total_across(everyone, pipeline.topology.pipeline.size)
    return {"count": items(total)} | network.task.reported(scores(total))
