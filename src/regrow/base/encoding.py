"""Values as typed JSON, for the trip between two processes. Unlike a pickle, a message cannot call or import anything.

None, booleans, numbers, strings and lists are JSON's own. Any other value is `{tag: [parts]}`. An instance travels as
the name of its class and its data. The receiver looks for that class among those that it has already, checks that it is
one that holds data, and fills in an empty instance without calling a constructor or a `__setstate__`.

This file does not need PyTorch. `base.serialization` adds tensors and arrays.
"""

import base64
import dataclasses
import json
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from inspect import getattr_static
from pathlib import Path, PurePath, PurePosixPath
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

from regrow.base.errors import InputError, RunError

Tagged = tuple[str, Iterable[Any]]
ClassName = list[Any]  # module, qualified name, field names, and the same for its base class

_JSONS_OWN = frozenset({type(None), bool, int, float, str})
_BASES = (OrderedDict, dict, list, tuple, str, int, float, SimpleNamespace, object)
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
# A script and a task's file are modules whose names differ from process to process.
_USERS_MODULES = ("__main__", "__mp_main__", "regrow_user_")


class Unsendable(InputError):
    """A value is not data, or is of a class that the receiver does not have."""


def encode(value: object, extension: Callable[[Any], Tagged | None] = lambda _: None) -> bytes:
    """`extension` gives the tag and the parts of each value that it knows, and None for any other."""

    def tree(item: Any) -> Any:
        kind = type(item)
        if kind in _JSONS_OWN:
            return item
        if kind is list:
            return [tree(part) for part in item]
        if kind in _WRITERS:
            tag, parts = kind.__name__, _WRITERS[kind](item)
        else:
            tag, parts = extension(item) or _take_apart(item, tree)
        return {tag: [tree(part) for part in parts]}

    try:
        return json.dumps(tree(value), separators=(",", ":"), check_circular=False).encode()
    except RecursionError:
        raise Unsendable(
            "a value that contains itself cannot be sent to another process; pass plain containers"
        ) from None


def decode(message: bytes, extensions: Mapping[str, Callable[..., Any]] = MappingProxyType({})) -> Any:
    """The value that `encode` was given. `extensions` make a value from its parts, for each tag of the extension."""

    def build(node: dict[str, list[Any]]) -> Any:
        ((tag, parts),) = node.items()
        return (_READERS.get(tag) or extensions[tag])(*parts)

    try:
        return json.loads(message, object_hook=build)
    except Unsendable:
        raise
    except Exception as error:
        raise unreadable(error) from error


def unreadable(cause: Exception) -> RunError:
    return RunError(
        f"a message from another process cannot be read ({type(cause).__name__}: {cause!s:.200}); "
        "give every host the same version of regrow, and each job a port of its own"
    )


def _take_apart(item: Any, tree: Callable[[Any], Any]) -> Tagged:
    kind = type(item)
    if isinstance(item, PurePath):
        return "path", (str(item), isinstance(item, Path))
    if isinstance(item, Enum) and item.name in kind.__members__:
        return "member", (_name_of(kind), item.name)
    if isinstance(item, Exception):
        return "error", _parts_of_error(item, tree)
    if kind is defaultdict and item.default_factory in _FACTORIES.values():
        return "defaultdict", (item.default_factory.__name__, dict(item))
    if not _holds_data(kind):
        raise Unsendable(
            f"a {kind.__module__}.{kind.__qualname__} cannot be sent to another process; pass tensors, arrays, numbers "
            "and strings, in tuples, lists, mappings or dataclasses, and keep the rest inside the block that uses it"
        )
    base, state = _base_of(kind), object.__getstate__(item)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    content = list(base.items(item)) if issubclass(base, dict) else _CONTENTS.get(base, lambda _: None)(item)
    return "instance", (_name_of(kind), content, attributes or {}, slots or {})


def _holds_data(kind: type) -> bool:
    """Whether a peer may have one made. Most classes stand for something, such as a file that `__del__` removes."""
    is_container = issubclass(kind, tuple | list | str | int | float | Mapping | SimpleNamespace)
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "__pydantic_fields_set__")
    is_data = is_container or is_record or kind.__module__.startswith(_USERS_MODULES)
    return is_data and not hasattr(kind, "__del__") and not issubclass(kind, Enum | type | defaultdict | set | deque)


def _base_of(kind: type) -> Any:
    return next(base for base in _BASES if issubclass(kind, base))


def _instance(name: ClassName, content: Any, attributes: dict[str, Any], slots: dict[str, Any]) -> Any:
    kind = _class_named(name)
    if not _holds_data(kind):
        raise TypeError(f"{kind.__name__} is not a class that holds data")
    base = _base_of(kind)
    if kind.__module__ == "torch.return_types":  # tuples written in C, which only their own constructor can fill
        return kind(content)
    instance = base.__new__(kind, content) if base in (tuple, str, int, float) else base.__new__(kind)
    if base is list:
        list.extend(instance, content)
    for key, part in content if issubclass(base, dict) else ():
        base.__setitem__(instance, key, part)
    if attributes:
        vars(instance).update(attributes)
    for key, part in slots.items():
        MemberDescriptorType.__set__(getattr_static(kind, key), instance, part)  # refuses a property
    return instance


def _member(name: ClassName, member: str) -> Enum:
    return _class_named(name).__members__[member]


def _parts_of_error(error: Exception, tree: Callable[[Any], Any]) -> tuple[Any, ...]:
    """An error must always arrive, so it goes without whatever in it cannot be sent."""

    def is_sendable(part: object) -> bool:
        with suppress(Unsendable, RecursionError):
            tree(part)
            return True
        return False

    arguments = _built_in_base(type(error)).__reduce__(error)[1]  # an OSError's hold its file's name too
    names = [_name_of(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    attributes = {key: part for key, part in vars(error).items() if is_sendable(part)}
    return names, str(error), arguments if is_sendable(arguments) else (str(error),), attributes


def _error(names: list[ClassName], message: str, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    """Of the error's own class if this process has it and it says the same, or else of the nearest base that does."""
    for name in names:
        for given in (arguments, (message,)):
            with suppress(Exception):
                kind = _class_named(name)
                if issubclass(kind, Exception) and not hasattr(kind, "__del__"):
                    base = _built_in_base(kind)
                    error: Exception = base.__new__(kind, *given)
                    base.__init__(error, *given)
                    vars(error).update(attributes)
                    if str(error) == message:
                        return error
    return RunError(message)


def _built_in_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _name_of(kind: type) -> ClassName:
    base = kind.__bases__[0] if kind.__module__ != "builtins" else None
    return [kind.__module__, kind.__qualname__, _fields(kind), base and _name_of(base)]


def _fields(kind: type) -> list[str]:
    return list(getattr(kind, "__dataclass_fields__", None) or getattr(kind, "__match_args__", ()))


def _class_named(name: ClassName) -> Any:
    """A class that this process has already. Plain `getattr` would let a lazy module import something."""
    module, path, fields, base = name
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr_static(found, step, None)
    if isinstance(found, type) and _fields(found) == fields:
        return found
    # It was made in a function, or came with a user's code. If that ran several times, the newest is the one in use.
    short = path.rpartition(".")[2]
    for kind in reversed(type.__subclasses__(_class_named(base))) if base else ():
        if kind.__name__ == short and _is_same_module(kind.__module__, module) and _fields(kind) == fields:
            return kind
    raise Unsendable(
        f"another process sent a {module}.{path}, a class that this one does not have; "
        "define or import it at the top of the task's file, and give every host the same code"
    )


def _is_same_module(mine: str, theirs: str) -> bool:
    return mine == theirs or (mine.startswith(_USERS_MODULES) and theirs.startswith(_USERS_MODULES))


def _as_text(content: bytes) -> tuple[str]:
    return (base64.b64encode(content).decode(),)


_CONTENTS: dict[type, Callable[[Any], Any]] = {
    list: list.copy,
    tuple: lambda item: list(tuple.__iter__(item)),
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}
_WRITERS: dict[type, Callable[[Any], Iterable[Any]]] = {
    **dict.fromkeys((tuple, set, frozenset), iter),
    **dict.fromkeys((dict, MappingProxyType), lambda item: (list(item), list(item.values()))),
    **dict.fromkeys((range, slice), lambda item: (item.start, item.stop, item.step)),
    **dict.fromkeys((bytes, bytearray), _as_text),
    deque: lambda item: (list(item), item.maxlen),
    complex: lambda item: (item.real, item.imag),
    type(...): lambda _: (),
}
_READERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *parts: parts,
    "set": lambda *parts: set(parts),
    "frozenset": lambda *parts: frozenset(parts),
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "mappingproxy": lambda keys, values: MappingProxyType(dict(zip(keys, values, strict=True))),
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
    "range": range,
    "slice": slice,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "deque": deque,
    "complex": complex,
    "ellipsis": lambda: ...,
    "path": lambda text, is_concrete: Path(text) if is_concrete else PurePosixPath(text),
    "member": _member,
    "error": _error,
    "instance": _instance,
}
