"""The trained module that a checkpoint or a shipped folder holds."""

import os
from contextlib import nullcontext
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import nn

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.base.task import Task
from regrow.config.schema import Config
from regrow.model.hub.origin import Origin, quietly, transformers
from regrow.model.hub.weights import fill, load_weights, to_be_loaded
from regrow.optim.precision import Precision
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.shipped import Shipped, distinct, read_model
from regrow.sparse.packing import pack_state
from regrow.tasks.building import task_of_checkpoint
from regrow.tasks.recipes import stored_config
from regrow.tasks.registry import spec_of

_sources: WeakKeyDictionary[nn.Module, Checkpoint] = WeakKeyDictionary()


def load(
    path: str | os.PathLike[str], *, model: nn.Module | None = None, best: bool = False, trust_code: bool = False
) -> nn.Module:
    """The model of a shipped folder, a checkpoint, or a run's last or `best`: in eval mode, on the CPU, and sparse.

    A built-in task's model needs nothing else, nor does a shipped transformers model. For any other, give as `model` a
    dense instance, which may be on the meta device, and is filled in place. For a run of your own task, `trust_code`
    lets your function build it instead. The global generators and the number of threads stay as they were.

    A shipped model is frozen, as is one that was given.
    """
    checkpoint = read_model(path, best=best)
    if model is None:
        model = trained_module(checkpoint, trust_code=trust_code)
    elif not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; give an instance of your torch.nn.Module")
    else:
        fill(model, _as_shipped(checkpoint), "give a dense instance of the model that was saved")
    _sources[model] = checkpoint.without_tensors()
    return model


def source_of(model: nn.Module) -> Checkpoint | None:
    """What `load` made this model from, without the tensors."""
    return _sources.get(model)


def trained_module(checkpoint: Checkpoint, *, trust_code: bool = False) -> nn.Module:
    """In eval mode and fp32, on the CPU, with its sparse layers. A built-in task's needs no data, network or trust."""
    if isinstance(checkpoint, Shipped) and "task" not in checkpoint.config:
        return _of_transformers(checkpoint)
    if not (serving := spec_of(checkpoint.config.get("task")).serving):
        return own_task(checkpoint, trust_code=trust_code).model
    config = stored_config(checkpoint.config, trust_code=True)  # a rule of regrowth that it names is not imported
    with keeping_generators():
        return serving.model(checkpoint, config).cpu()


def own_task(checkpoint: Checkpoint, *, trust_code: bool) -> Task:
    """A user's task with its trained model. Only their function can make it, which is run, whatever data it reads."""
    return trained_task(checkpoint, stored_config(checkpoint.config, trust_code=trust_code))


def trained_task(checkpoint: Checkpoint, config: Config) -> Task:
    """With its data, and its model as `trained_module` gives it."""
    threads, is_built_in = torch.get_num_threads(), spec_of(config.task).serving is not None
    try:
        with keeping_generators(), to_be_loaded(checkpoint) if is_built_in else nullcontext():
            task = task_of_checkpoint(checkpoint, config)
    finally:
        torch.set_num_threads(threads)
    Precision(torch.float32, torch.float32).cast_model(task.model.eval())
    load_weights(task.model, checkpoint, f"make {config.task} build the model that was trained")
    task.model.cpu()
    return task


def _of_transformers(shipped: Shipped) -> nn.Module:
    origin = Origin.stored(shipped.files)
    if not (origin and shipped.state.get("is_of_transformers")):
        raise InputError(
            f"{shipped.path} holds no code, and its model is its maker's own; "
            "give a dense instance of that, as in regrow.load(folder, model=MyModel())"
        )
    config = origin.config()
    kind = getattr(transformers(), config.architectures[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers().PreTrainedModel)):
        raise InputError(f"{shipped.path} is a {config.architectures[0]}, which is unknown; upgrade transformers")
    with keeping_generators(), quietly(), to_be_loaded(shipped):
        model = kind(config)
    fill(model, shipped, "give it as model=, built with the arguments that it had")
    return model


def _as_shipped(checkpoint: Checkpoint) -> Shipped:
    if isinstance(checkpoint, Shipped):
        return checkpoint
    firsts, same = distinct(pack_state(checkpoint.model, checkpoint.sparse).tensors)
    tensors = dict(firsts)
    return replace(Shipped(**vars(checkpoint)), model=tensors | {key: tensors[first] for key, first in same.items()})
