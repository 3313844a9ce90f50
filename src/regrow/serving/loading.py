"""The trained module that a checkpoint holds."""

import os
from pathlib import Path

import torch
from torch import nn

from regrow.base.seeding import keeping_generators
from regrow.base.task import Task
from regrow.model.hub.weights import load_weights
from regrow.optim.precision import Precision
from regrow.runs.checkpoint import Checkpoint, read_trained
from regrow.tasks.building import task_of_checkpoint
from regrow.tasks.recipes import stored_config
from regrow.tasks.registry import spec_of


def trained_module(checkpoint: Checkpoint, *, trust_code: bool = False) -> nn.Module:
    """In eval mode and fp32, on the CPU, with its sparse layers. A built-in task's needs no data, network or trust."""
    if not (serving := spec_of(checkpoint.config.get("task")).serving):
        return own_task(checkpoint, trust_code=trust_code).model
    config = stored_config(checkpoint.config, trust_code=True)  # a rule of regrowth that it names is not imported
    with keeping_generators():
        return serving.model(checkpoint, config).cpu()


def own_task(checkpoint: Checkpoint, *, trust_code: bool) -> Task:
    """A user's task with its trained model. Only their function can make it, which is run, whatever data it reads."""
    config, threads = stored_config(checkpoint.config, trust_code=trust_code), torch.get_num_threads()
    try:
        with keeping_generators():
            task = task_of_checkpoint(checkpoint, config)
    finally:
        torch.set_num_threads(threads)
    model = task.model.cpu().eval()
    Precision(torch.float32, torch.float32).cast_model(model)
    load_weights(model, checkpoint, f"make {config.task} build the model that was trained")
    return task


def load(path: str | os.PathLike[str], *, best: bool = False, trust_code: bool = False) -> nn.Module:
    """The model of a checkpoint, or of a run's last or `best`: in eval mode and fp32, on the CPU, and still sparse.

    A built-in task's model needs only the checkpoint. That of your own task is built by your function, which needs
    `trust_code`. The global generators and the number of threads stay as they were.
    """
    return trained_module(read_trained(Path(path), best=best), trust_code=trust_code)
