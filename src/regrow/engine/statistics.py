"""Measuring batch norms' running statistics anew, for weights that no step has seen, such as an average."""

from functools import reduce

import torch

from regrow.engine.batches import Batches
from regrow.engine.pipeline import Pass, Pipeline
from regrow.engine.tally import Tally, add

_ENOUGH_SAMPLES = 50_000


@torch.no_grad()
def recompute_statistics(pipeline: Pipeline, batches: Batches) -> None:
    """From the micro-batches of the first epoch, or its first 50,000 samples. `pipeline` holds the whole model."""
    network, samples = pipeline.network, 0
    total: Tally = {}
    with network.norms.intercepted():
        for step in range(batches.steps_per_epoch):
            micros = range(len(batches.micro_rows(step)))
            data = dict(zip(micros, batches.fetch_many(step, micros), strict=True))
            counts = {micro: network.objective.counts(batch) for micro, batch in data.items()}
            forward = Pass(pipeline, ("statistics", step), micros, data, counts, wants_metrics=False)
            forward.run()
            total = reduce(add, forward.tallies.values(), total)
            samples += sum(batch.rows for batch in data.values())
            if samples >= _ENOUGH_SAMPLES:
                break
    network.norms.apply(total, momentum=1.0)
