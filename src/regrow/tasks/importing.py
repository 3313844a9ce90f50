"""Importing the user's code that a config names."""

import hashlib
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from regrow.base.errors import InputError
from regrow.base.names import suggest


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
