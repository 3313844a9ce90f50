"""An evaluation as each of its processes goes through it."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.config.schema import Config
from regrow.engine.batches import Batches
from regrow.engine.evaluation import evaluate, validation_batches
from regrow.engine.fingerprint import fingerprint
from regrow.engine.holdings import share_out
from regrow.engine.keeper import Keeper
from regrow.engine.network import prepare, training_batches
from regrow.engine.pipeline import Pipeline
from regrow.engine.snapshot import load_tensors, without_tensors
from regrow.jobs.building import task_of
from regrow.jobs.console import speaking
from regrow.jobs.recipes import stored_config
from regrow.jobs.start import require_agreement
from regrow.parallel.topology import Topology
from regrow.runs.checkpoint import find_checkpoints, read_checkpoint


def evaluate_here(
    path: Path, overrides: Mapping[str, Any], given: Config, trust_code: bool, topology: Topology
) -> dict[str, Any]:
    keeper = Keeper.elect(topology.world, path.exists())
    results, built_for = [], None
    with speaking(given.log, aloud=keeper.here), keeping_generators(), torch.enable_grad():
        for folder in keeper.does(lambda: find_checkpoints(path)):
            checkpoint = keeper.does(partial(read_checkpoint, folder, optimizer=False), without_tensors)
            plain = {key: value for key, value in checkpoint.config.items() if key not in ("layout", "log")}
            config = stored_config(plain, overrides, trust_code=trust_code)
            if built_for != (config, checkpoint.files):
                built_for = config, checkpoint.files
                pipeline, batches = _build(config, checkpoint.files, topology)
            load_tensors(pipeline, keeper, checkpoint)
            val = evaluate(pipeline, batches, config)
            results.append({"checkpoint": str(folder), "step": checkpoint.step, "val": val})
    return {"results": results}


def _build(config: Config, files: Mapping[str, bytes], topology: Topology) -> tuple[Pipeline, Batches]:
    task = task_of(config, files)
    if task.val is None:
        raise InputError(f"the task {config.task} has no validation data; give it some, as Task.val or data.val_path")
    if topology.world.size > 1:
        require_agreement(topology.world, "data", {"val": fingerprint(task.val)}, "give every host the same files")
    network = prepare(task, config, *training_batches(task, config))
    holdings = share_out(network, config, replicas=1, micro_count=1)  # replicas that only score share no state
    return Pipeline(network, holdings, topology), validation_batches(task, config)
