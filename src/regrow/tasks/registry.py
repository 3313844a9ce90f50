"""Finding a task by its name: its schema at once, and its code only when it is made."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.config.schema import Config
from regrow.tasks.custom.config import CustomConfig

if TYPE_CHECKING:
    from regrow.base.task import Task
    from regrow.runs.checkpoint import Checkpoint


class _Home(NamedTuple):
    """A package with this schema in `config.py`, and `make(config, files)` in `task.py`."""

    package: str
    schema: str


BUILT_IN_TASKS = {
    "image": _Home("regrow.tasks.image", "ImageConfig"),
    "language": _Home("regrow.tasks.language", "LanguageConfig"),
    "bert-pretrain": _Home("regrow.tasks.bert_pretrain", "PretrainConfig"),
    "squad": _Home("regrow.tasks.squad", "SquadConfig"),
}


def schema_for(task: str) -> type[Config]:
    if home := BUILT_IN_TASKS.get(task):
        return getattr(import_module(f"{home.package}.config"), home.schema)
    if ":" in task:
        return CustomConfig
    if task.endswith(".py"):
        raise InputError(f"task is {task!r}; add the function that makes it, as in {task}:make")
    hint = suggest(task.lower(), BUILT_IN_TASKS)
    raise InputError(f"task is {task!r}, neither built in nor my_file.py:function; {hint}")


def task_files(checkpoint: "Checkpoint | None") -> Mapping[str, bytes]:
    """What a task needs of a checkpoint to make the same model, and to split the data as it was split."""
    if checkpoint and checkpoint.config["task"] in ("language", "bert-pretrain"):
        from regrow.data.corpus.split import files_with_split

        return files_with_split(checkpoint)
    if checkpoint and checkpoint.config["task"] == "image":
        from regrow.tasks.image import model as classifier

        return classifier.files_with_split(checkpoint)
    return checkpoint.files if checkpoint else {}


def make_task(
    config: Config, files: Mapping[str, bytes] = MappingProxyType({}), function: Callable[[Config], Any] | None = None
) -> "Task":
    """Build the config's task, after the caller has seeded.

    `files` are a checkpoint's, such as its tokenizer. `function` stands in for the one that `config.task` names.
    """
    from regrow.base.task import Task

    if home := BUILT_IN_TASKS.get(config.task):
        return import_module(f"{home.package}.task").make(config, files)
    make = function or import_named(config.task)
    wants_files = callable(make) and "files" in inspect.signature(make).parameters
    task = make(config, **({"files": files} if wants_files else {})) if callable(make) else None
    if not isinstance(task, Task):
        found = f"returned a {type(task).__name__}" if callable(make) else f"is a {type(make).__name__}"
        raise InputError(f"{config.task} {found}; give a function that takes the config and returns a regrow.Task")
    return task


def import_named(reference: str) -> object:
    """What `file.py:name` or `module:name` refers to. An error inside that code is raised as it is."""
    home, _, name = reference.rpartition(":")
    if not name or not (home.endswith(".py") or all(part.isidentifier() for part in home.split("."))):
        raise InputError(f"{reference!r} names no code; write my_file.py:name or module:name")
    found: Any = _run_file(Path(home).absolute()) if home.endswith(".py") else _import(home)
    for part in name.split("."):
        if not hasattr(found, part):
            offered = [key for key, value in vars(found).items() if key[0] != "_" and not isinstance(value, ModuleType)]
            raise InputError(f"{home} has no {name!r}; {suggest(part, offered)}")
        found = getattr(found, part)
    return found


def _import(module: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"there is no module {module!r}; install it, or name a file as my_file.py:name") from None


def _run_file(path: Path) -> ModuleType:
    """Run a file as Python runs a script, so that it can import its neighbours, but once for each content."""
    import cloudpickle

    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path of the code") from None
    name = f"regrow_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)  # no other process could import it by this name
    return module
