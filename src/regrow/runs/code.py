"""What identifies a user's code: digests of the functions and classes that a task reaches, and of what they read.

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
from argparse import Namespace
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

VALUE_OF = "the value of "
_PYTHON = "the version of Python"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_MOST_ITEMS, _MOST_LEVELS = 256, 6  # a larger container holds data, and not settings
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CHANGING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


def code_digests(entry_points: Iterable[object], products: Iterable[object] = ()) -> dict[str, str]:
    """By name. `entry_points` are the functions that a recipe names, and `products` what they made, such as modules.

    Libraries are left out, but for a package that holds an entry point.
    """
    entry_points = list(entry_points)
    walk = _Walk(
        {str(getattr(getattr(each, "func", each), "__module__", "")).partition(".")[0] for each in entry_points}
    )
    for settings in filter(is_dataclass, entry_points):  # such as a rule's `grow="random"`
        walk.note_value(type(settings).__name__, vars(settings))
    texts = walk.through([*entry_points, *products])
    digests = {name: hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12] for name, text in texts.items()}
    return digests and digests | {_PYTHON: "{}.{}".format(*sys.version_info)}


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The names of what differs. Another Python makes other bytecode, and is then named alone.

    A value counts only where both sides have it, since one that differs from process to process is not recorded.
    """
    if before and now and before[_PYTHON] != now[_PYTHON]:
        return [_PYTHON]
    names = {name for name in {**before, **now} if not name.startswith(VALUE_OF) or (name in before and name in now)}
    changed = {name for name in names - {_PYTHON} if before.get(name) != now.get(name)}
    return sorted(name for name in changed if name.removeprefix(VALUE_OF) not in changed - {name})


class _Walk:
    def __init__(self, own_packages: set[str]) -> None:
        self._own_packages = own_packages - {"regrow", "torch", "builtins", "functools"}
        self._texts: defaultdict[str, set[str]] = defaultdict(set)
        self._values: defaultdict[str, set[str]] = defaultdict(set)
        self._written: set[str] = set()  # what the code itself changes is a cache or a counter, and not a setting
        self._waiting: list[object] = []
        self._statements: dict[str, Mapping[str, list[ast.stmt]]] = {}

    def through(self, roots: Iterable[object]) -> dict[str, str]:
        """A text for each name that is reached."""
        self._waiting += roots
        seen: dict[int, object] = {}  # held, so that no later object takes the address
        while self._waiting:
            if id(value := self._waiting.pop()) not in seen:
                seen[id(value)] = value
                self._visit(value)
        for name, texts in self._values.items():
            if name[max(name.rfind("."), 0) :] not in self._written:
                self._texts[VALUE_OF + name] = texts
        return {name: "\0".join(sorted(texts)) for name, texts in sorted(self._texts.items())}

    def note_value(self, name: str, value: object, after: Sequence[dis.Instruction] = ()) -> None:
        """`after` is what the code does next. If that takes one attribute or key of the value, only that one counts."""
        self._waiting.append(value)
        path = ""
        with suppress(LookupError, TypeError):
            if _is_record(value) and after[0].opname == "LOAD_ATTR":
                path, value = after[0].argval, vars(value)[after[0].argval]
            elif type(value) is dict and [step.opname for step in after[:2]] == ["LOAD_CONST", "BINARY_SUBSCR"]:
                path, value = after[0].argval, value[after[0].argval]
        if (text := _plain(value)) is not None:
            self._values[name].add(f"{path}={text}")

    def _visit(self, value: object) -> None:
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, partial):
            self._waiting.append(value.func)
            name = f"the arguments of {getattr(value.func, '__name__', 'a partial')}"
            self.note_value(name, (value.args, value.keywords))
        else:
            self._waiting += [type(value), *_parts(value)]

    def _function(self, function: FunctionType) -> None:
        self._waiting.append(getattr(function, "__wrapped__", None))
        code, scope = function.__code__, function.__globals__
        if not self._is_users(scope.get("__name__", ""), code.co_filename):
            return
        listings = [_listing(each) for each in _with_nested(code)]
        self._texts[function.__qualname__].add(repr([meaning for _, meaning in listings]))
        names = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(names, (function.__defaults__ or ())[::-1], strict=False)) | (function.__kwdefaults__ or {})
        for name, default in defaults.items():
            self.note_value(name, default)

        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        steps = [step for instructions, _ in listings for step in instructions]
        attributes = {name for each in _with_nested(code) for name in each.co_names}
        self._written |= _written_by(steps, {*cells, *defaults})
        for index, step in enumerate(steps):
            after = steps[index + 1 : index + 3]
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._global(scope, step.argval, attributes, after)
            elif step.opname == "LOAD_DEREF" and step.argval in cells:
                with suppress(ValueError):  # the variable has no value yet
                    self.note_value(step.argval, cells[step.argval].cell_contents, after)
            elif step.opname == "IMPORT_NAME":
                for module in (step.argval, f"{scope.get('__package__')}.{step.argval}".rstrip(".")):
                    self._module(sys.modules.get(module), attributes)

    def _class(self, cls: type) -> None:
        module = sys.modules.get(cls.__module__)
        if not self._is_users(cls.__module__, getattr(module, "__file__", None if module else "")):
            return
        self._texts[cls.__name__].add(repr([base.__name__ for base in cls.__bases__]))
        self._waiting += cls.__bases__
        for key, member in vars(cls).items():
            if not key.startswith("_"):
                self.note_value(f"{cls.__name__}.{key}", member)
            elif isinstance(member, FunctionType | staticmethod | classmethod | property):
                self._waiting.append(member)

    def _module(self, module: object, attributes: set[str]) -> None:
        """Those of a user's module's names that the code may take from it."""
        if isinstance(module, ModuleType) and self._is_users(module.__name__, getattr(module, "__file__", "")):
            for name in sorted(attributes & vars(module).keys()):
                self._global(vars(module), name, attributes - {name})

    def _global(
        self, scope: Mapping[str, Any], name: str, attributes: set[str], after: Sequence[dis.Instruction] = ()
    ) -> None:
        """An object that is not plain data, such as a loss or a transform, counts by the statements that set it."""
        if name not in scope or name.startswith("__"):
            return
        value = scope[name]
        if isinstance(value, ModuleType):
            self._module(value, attributes)
            return
        self.note_value(name, value, after)
        if isinstance(value, FunctionType | type):
            if value.__name__ != name:  # such as `activation = nn.ReLU`
                self._texts[name].add(value.__name__)
        elif not _is_record(value) and (statements := self._set_by(scope.get("__file__") or "", name)):
            self._texts[name].update(map(ast.unparse, statements))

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


def _listing(code: CodeType) -> tuple[list[dis.Instruction], list[tuple[str, object]]]:
    """The instructions, and what each does, without what an edited comment or line break could change."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [step.offset for step in steps]

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return bisect_left(offsets, step.argval)
        return _plain(code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)

    return steps, [(step.opname, operand(step)) for step in steps]


def _written_by(steps: Sequence[dis.Instruction], outer: set[str]) -> set[str]:
    """The variables that these instructions set or change in place, and the attributes, each after a dot."""

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    def is_change(step: dis.Instruction) -> bool:
        calls = step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _CHANGING_METHODS
        return calls or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR")

    targets, written = {start(step) for step in steps if is_change(step)}, set()
    for step in steps:
        if step.opname.startswith("STORE_") or start(step) in targets:
            if step.opname.endswith("_ATTR"):
                written.add(f".{step.argval}")
            elif step.opname.endswith("_GLOBAL") or (isinstance(step.argval, str) and step.argval in outer):
                written.add(step.argval)
    return written


def _is_record(value: object) -> bool:
    return isinstance(value, Namespace | SimpleNamespace) or (
        is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type)
    )


def _plain(value: Any, levels: int = _MOST_LEVELS) -> str | None:
    """The text of a number, a string or a small container of them. Where a file lies is no part of the code."""
    if isinstance(value, str) and "/" in value and (os.path.isabs(value) or os.path.exists(value)):  # noqa: PTH110, PTH117
        return "a path"
    if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
        return repr(value)
    items = list(vars(value).items()) if _is_record(value) else value
    if not levels or type(items) not in (tuple, list, set, frozenset, dict) or len(items) > _MOST_ITEMS:
        return None
    parts = [str(_plain(item, levels - 1)) for item in (items.items() if isinstance(items, dict) else items)]
    return repr(parts if isinstance(items, tuple | list) else sorted(parts))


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
