"""The input pipeline on its own, to see whether it can keep up: `regrow train --data-only`."""

import time
from typing import Any

from regrow.base.seeding import keeping_generators
from regrow.data.batches import training_batches
from regrow.data.loading import Loader
from regrow.distributed.topology import Topology
from regrow.tasks.building import task_of, with_fixed_seed
from regrow.tasks.recipes import Recipe
from regrow.training.console import showing_progress, speaking


def load_only(recipe: Recipe, stop_at: int | None, topology: Topology) -> dict[str, Any]:
    """Fetch the batches of the first epoch, or of `stop_at` steps, as a run would. Nothing is trained or written."""
    config, layout = with_fixed_seed(recipe.config), recipe.config.layout
    with speaking(config.log, aloud=topology.world.rank == 0) as console, keeping_generators():
        batches, timeline = training_batches(task_of(config, None, recipe.objects), config)
        steps = range(min(stop_at or timeline.steps_per_epoch, timeline.total_steps))
        shown = config.log.progress and topology.world.rank == 0
        mine = steps if topology.pipeline.rank == 0 else range(0)
        topology.world.all_gather_object(None)  # so that the clocks start together
        started = time.perf_counter()
        with (
            Loader.on(layout, batches, topology.share, mine) as loader,
            showing_progress(console, steps, len(steps), lambda: "loading only", enabled=shown) as advance,
        ):
            for step in mine:
                loader.at(step)
                advance(step + 1)
        seconds = max(topology.world.all_gather_object(time.perf_counter() - started))
    samples = sum(sum(batches.micro_rows(step)) for step in steps)
    return {"steps": len(steps), "samples": samples, "seconds": seconds, "samples_per_second": samples / seconds}
