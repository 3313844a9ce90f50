"""What identifies a user's code: a digest of each of their functions, classes and globals that a task reaches.

Functions count by their bytecode. So comments, formatting, where a file lies and the rest of a script (such as its
call of `regrow.train`) play no part, and a notebook's code counts as a file's does.
"""

import ast
import dis
import hashlib
import linecache
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PYTHON = "the version of Python"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MOST_ITEMS = 256  # of a container that are looked at, since a long one holds data and not code
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def code_digests(entry_points: Iterable[object], products: Iterable[object] = ()) -> dict[str, str]:
    """By name. `entry_points` are the functions that a recipe names, and `products` what they made, such as modules.

    Libraries are left out, but for a package that holds an entry point.
    """
    entry_points = list(entry_points)
    walk = _Walk({_module_name(getattr(each, "func", each)).partition(".")[0] for each in entry_points})
    for value in (*entry_points, *products):
        walk.visit(value)
    for settings in filter(is_dataclass, entry_points):  # such as a rule's `grow="random"`
        for key, value in vars(settings).items():
            walk.held(type(settings).__name__, key, value)
    texts = {name: "\0".join(sorted(parts)) for name, parts in sorted(walk.texts.items())}
    digests = {name: hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12] for name, text in texts.items()}
    return digests and digests | {_PYTHON: "{}.{}".format(*sys.version_info)}


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names of what differs. Another Python makes other bytecode, and is then named alone."""
    if before.get(_PYTHON) != now.get(_PYTHON):
        return [_PYTHON] if before and now else list({**before, **now}.keys() - {_PYTHON})
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


class _Walk:
    def __init__(self, own_packages: set[str]) -> None:
        self.texts: defaultdict[str, set[str]] = defaultdict(set)
        self._own_packages = own_packages - {"regrow", "torch", "builtins", "functools"}
        self._seen: dict[int, object] = {}
        self._statements: dict[str, Mapping[str, list[ast.stmt]]] = {}

    def visit(self, value: object) -> None:
        if _plain(value) is not None or id(value) in self._seen:
            return
        self._seen[id(value)] = value  # held, so that no later object takes its address
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, partial):
            self.visit(value.func)
            for key, given in (*enumerate(value.args), *value.keywords.items()):
                self.held(f"the arguments of {getattr(value.func, '__qualname__', 'a partial')}", key, given)
        else:
            self.visit(type(value))
            for part in _parts(value):
                self.visit(part)

    def _function(self, function: FunctionType) -> None:
        self.visit(getattr(function, "__wrapped__", None))
        if not self._is_users(function.__globals__.get("__name__", ""), function.__code__.co_filename):
            return
        name, codes = function.__qualname__, list(_with_nested(function.__code__))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        self.texts[name].add(repr([_meaning(step) for step in steps if step.opname not in ("NOP", "EXTENDED_ARG")]))
        for key, default in (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()):
            self.held(name, key, default)
        written = {step.argval for step in steps if step.opname == "STORE_DEREF"}
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if key not in written and key != "__class__":  # one that it writes to is a counter, not a setting
                with suppress(ValueError):  # the variable has no value yet
                    self.held(name, key, cell.cell_contents)

        attributes = {name for code in codes for name in code.co_names}
        for step in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._global(function.__globals__, step.argval, attributes)
            elif step.opname == "IMPORT_NAME":
                for module in (step.argval, f"{function.__globals__.get('__package__')}.{step.argval}".rstrip(".")):
                    self._module(sys.modules.get(module), attributes)

    def _class(self, cls: type) -> None:
        module = sys.modules.get(cls.__module__)
        if not self._is_users(cls.__module__, getattr(module, "__file__", None if module else "")):
            return
        self.texts[cls.__name__].add(repr([base.__name__ for base in cls.__bases__]))
        for base in cls.__bases__:
            self.visit(base)
        for key, member in vars(cls).items():
            if not key.startswith("_"):
                self.held(cls.__name__, key, member)
            elif isinstance(member, FunctionType | staticmethod | classmethod | property):
                self.visit(member)

    def _module(self, module: object, attributes: set[str]) -> None:
        """Those of a user's module's names that the code may take from it."""
        if isinstance(module, ModuleType) and self._is_users(module.__name__, getattr(module, "__file__", "")):
            for name in sorted(attributes & vars(module).keys()):
                self._global(vars(module), name, attributes - {name})

    def _global(self, scope: Mapping[str, Any], name: str, attributes: set[str]) -> None:
        """Data counts by the statements that set it, since its value may be a cache, a counter or a host's own."""
        if name not in scope or name.startswith("__"):
            return
        value = scope[name]
        if isinstance(value, ModuleType):
            self._module(value, attributes)
            return
        self.visit(value)
        if isinstance(value, FunctionType | type):
            if value.__name__ != name:  # such as `activation = nn.ReLU`
                self.texts[name].add(value.__name__)
        elif statements := self._set_by(scope.get("__file__") or "", name):
            self.texts[name].update(map(ast.unparse, statements))
        elif (text := _plain(value)) is not None:  # it was imported, or set in a notebook
            self.texts[name].add(text)

    def held(self, owner: str, key: object, value: object) -> None:
        self.visit(value)
        if (text := _plain(value)) is not None:
            self.texts[owner].add(f"{key}={text}")

    def _set_by(self, file: str, name: str) -> list[ast.stmt]:
        """The statements of a file that set a global, and those that set what they read."""
        if file not in self._statements:
            linecache.checkcache(file)
            self._statements[file] = _statements_by_name("".join(linecache.getlines(file)))
        by_name, waiting = self._statements[file], [name]
        found: dict[ast.stmt, None] = {}
        while waiting:
            for statement in by_name.get(waiting.pop(), ()):
                if statement not in found:
                    found[statement] = None
                    waiting += [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
        return [_without_paths(statement) for statement in found]

    def _is_users(self, module: str, file: str | None) -> bool:
        package = module.partition(".")[0]
        if package in self._own_packages or module == "__main__":
            return True
        if file is None or package == "regrow" or package in sys.stdlib_module_names:
            return False
        return not (file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file)


def _module_name(value: object) -> str:
    return str(getattr(value, "__module__", ""))


def _parts(value: object) -> list[object]:
    """What a wrapper or a container holds, where code may hide."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, dict | list | tuple):
        items: Any = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= _MOST_ITEMS else []
    return [] if isinstance(value, ModuleType) else [getattr(value, "__dict__", None)]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _meaning(step: dis.Instruction) -> tuple[str, str | None]:
    """An instruction without what an edited comment or line break could change."""
    return step.opname, None if step.opcode in dis.hasjrel else _plain(step.argval)


def _plain(value: object) -> str | None:
    """The text of a value that cannot change. Where a file lies is no part of the code: content identifies data."""
    if isinstance(value, str) and os.path.isabs(value):  # noqa: PTH117
        return "a path"
    if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
        return repr(value)
    if type(value) in (tuple, frozenset) and isinstance(value, tuple | frozenset) and len(value) <= _MOST_ITEMS:
        parts = list(map(_plain, value))
        return None if None in parts else repr(parts if isinstance(value, tuple) else sorted(map(str, parts)))
    return None


def _without_paths(statement: ast.stmt) -> ast.stmt:
    for node in ast.walk(statement):
        if isinstance(node, ast.Constant) and _plain(node.value) == "a path":
            node.value = "a path"
    return statement


def _statements_by_name(source: str) -> dict[str, list[ast.stmt]]:
    """A module's statements outside its functions and classes, by the globals that they set or change."""
    found: defaultdict[str, list[ast.stmt]] = defaultdict(list)
    try:
        waiting: list[ast.AST] = [ast.parse(source)]
    except SyntaxError:  # it is being edited
        return {}
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                    found[name].append(node)
        elif not isinstance(node, _DEFINITIONS):
            waiting += ast.iter_child_nodes(node)
    return found
