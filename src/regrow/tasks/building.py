"""Making what a config describes in the same way in every job and every process."""

import logging
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from typing import Any

import torch

from regrow.base.callback import Callback
from regrow.base.errors import InputError
from regrow.base.seeding import seed_all
from regrow.base.task import Task
from regrow.base.wording import listed
from regrow.config.loader import code_named
from regrow.config.schema import Config
from regrow.model.hub.drawn import without_load_report
from regrow.optim.adapter import Maker
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.code import changed_code
from regrow.sparse.regrowth.rules import Rule, find_rule
from regrow.tasks.custom import task as custom
from regrow.tasks.importing import import_named
from regrow.tasks.recipes import NO_OBJECTS, Objects
from regrow.tasks.registry import spec_of
from regrow.training.provenance import code_of

log = logging.getLogger("regrow")


def with_fixed_seed(config: Config) -> Config:
    """Seed 0 in place of `seed: random`, for a job that writes no run and so could not record a drawn seed."""
    return config.model_copy(update={"seed": 0}) if config.seed == "random" else config


def task_of(config: Config, checkpoint: Checkpoint | None, objects: Objects = NO_OBJECTS) -> Task:
    """`config` has its seed and threads settled. `checkpoint` is the one whose weights will be loaded."""
    # Whatever a file draws or sets when it is first run must come before the seed.
    function = _find(config.task, objects) if ":" in config.task else None
    torch.set_num_threads(config.compute.threads or torch.get_num_threads())
    seed_all(config.seed, "task")
    with without_load_report() if checkpoint else nullcontext():
        files = spec_of(checkpoint.config["task"]).files(checkpoint) if checkpoint else {}
        return custom.make(config, files, function) if function else spec_of(config.task).make(config, files)


def task_of_checkpoint(checkpoint: Checkpoint, config: Config) -> Task:
    """The task as its code makes it today, which may be just what is wanted: a new metric, say."""
    task = task_of(config, checkpoint)
    before, now = checkpoint.state.get("code", {}), code_of(task, user_code(config, NO_OBJECTS, ["task"]))
    if changed := [name for name in changed_code(before, now) if name in before and name in now]:
        log.warning("%s was trained with other code (%s), and runs with today's", checkpoint.path, listed(changed))
    return task


def rule_of(config: Config, objects: Objects) -> Rule | None:
    """How the pattern moves. None is a static one."""
    method = config.sparsity.method if config.sparsity else "static"
    if ":" not in method:
        return find_rule(method)
    if not isinstance(rule := _find(method, objects), Rule):
        raise InputError(f"sparsity.method: {method} is a {type(rule).__name__}; give a regrow.Rule")
    return rule


def optimizer_of(config: Config, objects: Objects) -> Maker | None:
    """The user's function that makes the optimisers. None is a built-in one."""
    if not config.optimizer.is_custom:
        return None
    make = _find(config.optimizer.name, objects)
    if isinstance(make, type) or not callable(make):
        raise InputError(
            f"optimizer.name: {config.optimizer.name} is no function; give make(named_parameters, config), "
            "which returns a torch optimiser or a list of them"
        )
    return lambda named_parameters: make(named_parameters, config)


def callbacks_of(config: Config, objects: Objects, given: Iterable[object]) -> list[Callback]:
    """Those that the config names, and then the `given` ones. A class is called with no arguments."""
    callbacks = []
    for found in (*(_find(name, objects) for name in config.callbacks), *given):
        callback = found() if isinstance(found, type) and issubclass(found, Callback) else found
        if not isinstance(callback, Callback):
            name = getattr(found, "__name__", type(found).__name__)
            raise InputError(f"the callback {name} is no regrow.Callback; give a subclass of it, or an instance of one")
        callbacks.append(callback)
    return callbacks


def user_code(config: Config, objects: Objects, keys: Collection[str] | None = None) -> list[object]:
    """The user's functions and rules that the config names, under any setting or only under `keys`."""
    return [_find(name, objects) for key, name in code_named(config).items() if keys is None or key in keys]


def _find(name: str, objects: Objects) -> Any:
    return objects[name] if name in objects else import_named(name)
