"""Making what a config describes in the same way in every job and every process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from regrow.base.errors import InputError
from regrow.base.seeding import seed_all
from regrow.config.schema import Config
from regrow.engine.compiling import compiler_set_up
from regrow.engine.device import on_device
from regrow.engine.task import Task
from regrow.parallel.topology import Topology
from regrow.sparse.rules import Rule, find_rule
from regrow.tasks.registry import import_named, make_task


@contextmanager
def computing(config: Config, topology: Topology) -> Iterator[Topology]:
    """Set the device and the compiler up as the config says. The topology comes back with the device in it."""
    with on_device(config, topology) as placed, compiler_set_up(config):
        yield placed


def with_fixed_seed(config: Config) -> Config:
    """For a job that writes no run, in which `seed: random` could be recorded."""
    return config.model_copy(update={"seed": 0}) if config.seed == "random" else config


def task_of(config: Config, files: Mapping[str, bytes], function: Callable[[Config], Any] | None = None) -> Task:
    """`config` has its seed and threads settled. `files` are a checkpoint's."""
    if function is None and ":" in config.task:
        import_named(config.task)  # whatever the file draws or sets when it is first run must come before the seed
    torch.set_num_threads(config.compute.threads or torch.get_num_threads())
    seed_all(config.seed, "task")
    return make_task(config, files, function)


def rule_of(config: Config) -> Rule | None:
    """How the pattern moves. None is a static one."""
    method = config.sparsity.method if config.sparsity else "static"
    if ":" not in method:
        return find_rule(method)
    if not isinstance(rule := import_named(method), Rule):
        raise InputError(f"sparsity.method: {method} is a {type(rule).__name__}; give a regrow.Rule")
    return rule
