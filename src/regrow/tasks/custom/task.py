"""From a config to a user's own task, by calling their function."""

import inspect

from regrow.base.errors import InputError
from regrow.base.task import Task
from regrow.config.schema import Config
from regrow.tasks.custom.config import SCHEMA
from regrow.tasks.importing import import_named
from regrow.tasks.spec import Files, TaskSpec


def make(config: Config, files: Files, function: object = None) -> Task:
    """`function` takes the place of the one that `config.task` names."""
    function = function or import_named(config.task)
    wants_files = callable(function) and "files" in inspect.signature(function).parameters
    task = function(config, **({"files": files} if wants_files else {})) if callable(function) else None
    if not isinstance(task, Task):
        found = f"returned a {type(task).__name__}" if callable(function) else f"is a {type(function).__name__}"
        raise InputError(f"{config.task} {found}; give a function that takes the config and returns a regrow.Task")
    return task


SPEC = TaskSpec(SCHEMA, make)
