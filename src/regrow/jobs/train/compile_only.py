"""Filling the compiler's cache without training: `regrow train --compile-only`."""

import time
from typing import Any

import torch

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.distributed.topology import Topology
from regrow.jobs.train.run import make_trainer, make_validator
from regrow.model.compiling import compiler_cache
from regrow.tasks.building import computing, task_of, with_fixed_seed
from regrow.tasks.recipes import Recipe
from regrow.training.console import speaking
from regrow.training.step import forward_backward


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
        trainer = make_trainer(config, task, topology, recipe.objects)
        batches = trainer.batches
        with trainer.network.norms.intercepted():
            for step in (0, batches.steps_per_epoch - 1):
                micros = topology.share(len(batches.micro_rows(step)))
                forward_backward(trainer, step, batches.fetch_many(step, micros), inspect=False)
            if validator := make_validator(trainer):
                validator.try_out()
        return {"cache": str(compiler_cache(config)), "seconds": time.perf_counter() - started}
