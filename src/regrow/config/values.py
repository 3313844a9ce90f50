"""What a typed value stands for, given the setting that it is for."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from regrow.config.fields import entry_type, item_types, options
from regrow.config.yaml_reader import Bare, parse

_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?(0|[1-9](_?[0-9])*)")
_DECIMAL = re.compile(r"[-+]?((0|[1-9](_?[0-9])*)(\.([0-9](_?[0-9])*)?)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def unfold(value: Any, annotation: Any, source: str) -> Any:
    """A flag's value as YAML, if it opens with a bracket or a quote and the setting is not a single name."""
    if isinstance(value, Bare) and value.startswith(("[", "{", "'", '"')) and not _all_text(options(annotation)):
        return parse(value, source)
    return value


def interpret(value: Any, annotation: Any) -> Any:
    """Plain values in place of `Bare` ones. Where the setting takes only names or paths, digits stay as typed."""
    if isinstance(value, Mapping):
        return {key: interpret(item, entry_type(annotation)) for key, item in value.items()}
    single = [kind for kind in options(annotation) if not item_types(kind)]
    if isinstance(value, list | tuple):
        items = item_types(annotation)
        return [interpret(item, items[0] if len(items) == 1 else None) for item in value]
    if not isinstance(value, Bare):
        return value
    if value in _NULLS:
        return None
    if _all_text(single + item_types(annotation)):
        return str(value)
    if _WHOLE.fullmatch(value) and len(value) < 100:
        return int(value)
    if _DECIMAL.fullmatch(value):
        return float(value)
    return _SWITCHES.get(value.lower(), str(value))


def locate(path: str | os.PathLike[str], folders: Sequence[Path]) -> Path:
    """The absolute path in the first of `folders` that has it, or else in the first of them."""
    named = os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft)
    candidates = [(folder / named).absolute() for folder in folders]
    found = next(filter(os.path.exists, candidates), candidates[0])
    # Links are kept, except that only the file system knows where `..` leads from one.
    return Path(os.path.realpath(found)) if ".." in found.parts else found


def _all_text(kinds: Sequence[Any]) -> bool:
    return all(
        kind in (str, Path, NoneType)
        or (get_origin(kind) is Literal and all(isinstance(x, str) for x in get_args(kind)))
        for kind in kinds
    )
