"""Making what a config describes in the same way in every job and every process."""

import logging
import os
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from regrow.base.callback import Callback
from regrow.base.deferred import deferring, making_task, not_deferring, noting_deferred, settle, tensors_of
from regrow.base.errors import InputError
from regrow.base.seeding import seed_all
from regrow.base.task import Task
from regrow.base.wording import listed
from regrow.config.loader import code_named
from regrow.config.schema import Config
from regrow.data.batches import training_batches
from regrow.data.fingerprint import batch_digest
from regrow.model.hub.drawn import without_load_report
from regrow.model.hub.weights import load_weights
from regrow.optim.adapter import Maker
from regrow.runs.checkpoint import Checkpoint, is_checkpoint, read_trained
from regrow.runs.code import changed_code
from regrow.runs.folder import is_run
from regrow.sparse.regrowth.rules import Rule, find_rule
from regrow.tasks.custom import task as custom
from regrow.tasks.importing import import_named
from regrow.tasks.recipes import NO_OBJECTS, Objects, stored_config
from regrow.tasks.registry import spec_of
from regrow.training.machine import returning_freed_memory
from regrow.training.provenance import code_of

log = logging.getLogger("regrow")


def with_fixed_seed(config: Config) -> Config:
    """Seed 0 in place of `seed: random`, for a job that writes no run and so could not record a drawn seed."""
    return config.model_copy(update={"seed": 0}) if config.seed == "random" else config


def task_of(config: Config, checkpoint: Checkpoint | None, objects: Objects = NO_OBJECTS) -> Task:
    """`config` has its seed and threads settled. `checkpoint` is the one whose weights will be loaded."""
    if checkpoint is None and config.train.start_from:
        return _with_weights_of(read_trained(config.train.start_from), config, objects, "train.start_from")
    # Whatever a file draws or sets when it is first run must come before the seed.
    function = _find(config.task, objects) if ":" in config.task else None
    torch.set_num_threads(config.compute.threads or torch.get_num_threads())
    seed_all(config.seed, "task")
    with without_load_report() if checkpoint else nullcontext(), making_task(users=function is not None):
        files = spec_of(checkpoint.config.get("task", config.task)).files(checkpoint) if checkpoint else {}
        if function is None:
            return spec_of(config.task).make(config, files)
        with noting_deferred() as deferred:
            task = custom.make(config, files, function)
    # The engine would never load another model that the function deferred, such as one that its loss consults.
    settle(set(deferred) - set(tensors_of(task.model) if isinstance(task.model, torch.nn.Module) else ()))
    return task


def deferred_task_of(config: Config, checkpoint: Checkpoint | None, objects: Objects = NO_OBJECTS) -> Task:
    """As `task_of`, but weights that can be deferred are absent. `prepare` and `Pipeline` load what they need."""
    with deferring(), returning_freed_memory():
        return task_of(config, checkpoint, objects)


def teacher_of(config: Config, student: Task, objects: Objects) -> Task | None:
    """The recipe's own task, with the teacher's `model` section and weights. So it runs no code that a file names."""
    if not config.distill:
        return None
    name = config.distill.teacher
    plain = config.model_copy(update={"sparsity": None, "train": config.train.model_copy(update={"start_from": None})})
    if is_saved(name):
        checkpoint = read_trained(name)
        stored = stored_config(checkpoint.config, trust_code=True)
        if type(stored) is not type(config):
            raise InputError(f"distill.teacher: {name} is a run of the task {stored.task}; give one of {config.task}")
        with deferring():
            recipe = plain.model_copy(update={"model": stored.model})
            teacher = _with_weights_of(checkpoint, recipe, objects, "distill.teacher")
    elif not getattr(config.model, "pretrained", None):  # or the task might ignore the name, and draw a teacher
        raise InputError(f"distill.teacher: {name} is no run or checkpoint, and the student has no model.pretrained")
    else:
        whole = {"pretrained": name} | ({"keep_layers": None} if hasattr(config.model, "keep_layers") else {})
        teacher = deferred_task_of(
            plain.model_copy(update={"model": config.model.model_copy(update=whole)}), None, objects
        )
        if teacher.untrained or teacher.from_scratch:
            raise InputError(
                f"distill.teacher: {name} has no trained weights for {listed(teacher.untrained) or 'this task'}; "
                "train it on this data first, and give that run"
            )
    ours, theirs = (training_batches(task, config)[0].fetch(0, 0) for task in (student, teacher))
    if batch_digest(0, ours) != batch_digest(0, theirs):
        raise InputError(
            f"distill.teacher: {name} has another tokenizer, context, preprocessing, split or classes than the "
            "student; start the student from it, or from the model that it was trained from"
        )
    return teacher


def is_saved(path: str | os.PathLike[str]) -> bool:
    """Whether it is a run or a checkpoint, and not the name or folder of a pretrained model."""
    folder = Path(os.path.expanduser(path))  # noqa: PTH111
    return os.path.isdir(folder) and (is_run(folder) or is_checkpoint(folder))  # noqa: PTH112


def _with_weights_of(checkpoint: Checkpoint, config: Config, objects: Objects, setting: str) -> Task:
    task = task_of(config, checkpoint, objects)
    load_weights(task.model, checkpoint, f"give {setting} a run of this recipe's model")
    return replace(task, from_scratch=False, untrained=())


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
    with not_deferring():
        return objects[name] if name in objects else import_named(name)
