"""Parts of a run on their own, which write no folder: `regrow train --data-only` and `--compile-only`."""

import time
from typing import Any

import torch

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.data.batches import training_batches
from regrow.data.loading import Loader
from regrow.distributed.topology import Topology
from regrow.model.compiling import compiler_cache
from regrow.tasks.building import optimizer_of, rule_of, task_of, with_fixed_seed
from regrow.tasks.recipes import Recipe
from regrow.training.callbacks.validation import try_validation
from regrow.training.console import showing_progress, speaking
from regrow.training.device import computing
from regrow.training.plan import make_plan
from regrow.training.provenance import Provenance
from regrow.training.state import TrainState
from regrow.training.step import Trainer
from regrow.training.summary import announce


def load_only(recipe: Recipe, topology: Topology, *, stop_at: int | None) -> dict[str, Any]:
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


def compile_only(recipe: Recipe, topology: Topology) -> dict[str, Any]:
    """Go through a full and a short batch, in training and in evaluation. No run is written."""
    config, started = with_fixed_seed(recipe.config), time.perf_counter()
    if not config.compute.compile:
        raise InputError("--compile-only has nothing to compile; give --compute.compile true as well")
    with (
        speaking(config.log, aloud=topology.world.rank == 0),
        keeping_generators(),
        torch.enable_grad(),
        computing(config, topology) as topology,
    ):
        task = task_of(config, None, recipe.objects)
        plan = make_plan(task, config, topology)
        announce(plan, topology)
        state = TrainState(plan, topology, Provenance(task, config, topology), optimizer_of(config, recipe.objects))
        trainer, batches = Trainer(state, rule_of(config, recipe.objects)), plan.batches
        with plan.network.norms.intercepted():
            for step in (0, batches.steps_per_epoch - 1):
                trainer.forward_backward(step, batches.fetch_many(step, topology.share(len(batches.micro_rows(step)))))
            if plan.val_batches:
                try_validation(state)
        return {"cache": str(compiler_cache(config)), "seconds": time.perf_counter() - started}
