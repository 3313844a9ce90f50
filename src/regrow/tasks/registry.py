"""Finding a task by its name: its schema at once, and the rest, which needs PyTorch, only when a job asks."""

from importlib import import_module
from typing import TYPE_CHECKING

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.config.schema import Config

if TYPE_CHECKING:
    from regrow.tasks.spec import TaskSpec

BUILT_IN_TASKS = {
    "image": "image",
    "language": "language",
    "bert-pretrain": "bert_pretrain",
    "squad": "squad",
    "text": "text",
}
"""Each task's folder. Any other task is the user's own, which `custom` makes."""


def schema_for(task: str) -> type[Config]:
    if task in BUILT_IN_TASKS or ":" in task:
        return import_module(f"{_package(task)}.config").SCHEMA
    if task.endswith(".py"):
        raise InputError(f"task is {task!r}; add the function that makes it, as in {task}:make")
    hint = suggest(task.lower(), BUILT_IN_TASKS)
    raise InputError(f"task is {task!r}, neither built in nor my_file.py:function; {hint}")


def spec_of(task: object) -> "TaskSpec":
    """`task` is the setting, as a config or a checkpoint has it."""
    return import_module(f"{_package(str(task))}.task").SPEC


def _package(task: str) -> str:
    return f"regrow.tasks.{BUILT_IN_TASKS.get(task, 'custom')}"
