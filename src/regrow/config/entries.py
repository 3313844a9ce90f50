"""Taking a layer apart into single settings, each under a key that the schema knows."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic import JsonValue

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.config.fields import entry_type, item_types, options, section_in, settings
from regrow.config.layers import Layer, locate
from regrow.config.section import Section
from regrow.config.yaml_reader import MOST_LEVELS, TOO_DEEP, Bare, interpret, unfold

Key = tuple[str, ...]

CODE_KEYS: tuple[Key, ...] = (("task",), ("sparsity", "method"), ("optimizer", "name"), ("callbacks",))


@dataclass(frozen=True)
class Entry:
    """One setting. An entry that `opens` a mapping only makes sure that it exists, and keeps what it holds."""

    key: Key
    value: Any
    source: str
    opens: bool = False


def entries_of(layer: Layer, schema: type[Section], leave_out: Key = ()) -> list[Entry]:
    """The layer's settings as plain values, with paths made absolute. `leave_out` names top-level keys."""

    def walk(key: Key, kind: Any, value: Any, source: str) -> Iterator[Entry]:
        value = unfold(value, kind, source)
        if _is_deeper(value, MOST_LEVELS - len(key)):
            raise InputError(f"{source}: {'.'.join(key[:3])}: {TOO_DEEP}")
        section = section_in(kind)
        if not isinstance(value, Mapping) or not (section or entry_type(kind)):
            if not section or NoneType in options(kind):
                yield Entry(key, _anchor(key, kind, interpret(value, kind), layer, source), source)
            elif not (isinstance(value, Bare) and value == ""):  # a heading with nothing under it changes nothing
                plain = interpret(value, kind)
                yield Entry(key, {} if plain is None else plain, source)
            return
        yield Entry(key, {}, source, opens=bool(section or (value and entry_type(kind) is JsonValue)))
        for name, item in value.items():
            inner = layer.source(value, name) if layer.file else source
            if section:
                yield from walk(*_follow(key, kind, str(name).split("."), inner, schema), item, inner)
            else:
                yield from walk((*key, str(name)), entry_type(kind), item, inner)

    entries: list[Entry] = []
    for name, value in layer.settings.items():
        parts, source = str(name).split("."), layer.source(layer.settings, name)
        if parts[0] not in leave_out:
            entries += walk(*_follow((), schema, parts, source, schema), value, source)
    if layer.file:
        _refuse_repeats(entries)
    return entries


def _is_deeper(value: Any, levels: int) -> bool:
    """Dotted keys and mappings from Python nest in ways that the YAML reader does not see."""
    inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return levels < 0 or any(_is_deeper(item, levels - 1) for item in inside)


def _follow(key: Key, kind: Any, parts: list[str], source: str, schema: type[Section]) -> tuple[Key, Any]:
    """Where a dotted name leads from `key`, and the type there. Keys of the user's own keep their spelling."""
    while parts:
        taken = 1
        if section := section_in(kind):
            name = parts[0].replace("-", "_")
            if name not in section.model_fields:
                raise InputError(f"{source}: {_explain_unknown(key, parts, section, schema)}")
            kind = section.model_fields[name].annotation
        elif kind := entry_type(kind):
            if kind is not JsonValue:  # a name pattern or a length, which may hold dots itself
                taken = max(1, len(parts) - bool(section_in(kind)))
            name = ".".join(parts[:taken])
        else:
            raise InputError(f"{source}: {'.'.join(key)} is a single setting, and has no key {parts[0]}")
        key, parts = (*key, name), parts[taken:]
    return key, kind


def _explain_unknown(key: Key, parts: list[str], section: type[Section], schema: type[Section]) -> str:
    name, prefix = parts[0].replace("-", "_"), "".join(f"{part}." for part in key)
    close = difflib.get_close_matches(name.lower(), section.model_fields, n=1, cutoff=0.7)
    last = parts[-1].replace("-", "_").lower()
    elsewhere = [
        known for known, _ in settings(schema) if known.endswith(f".{last}") or known.replace(".", "_") == last
    ]
    if ":" in name or "=" in name:
        hint = "write `key: value`, with a space after the colon"
    elif prefix + name == "base":
        hint = "`base` belongs at the top of a recipe file"
    elif "args" in section.model_fields and name != "arg":
        hint = f"keys of your own go under {prefix}args"
    elif close and (len(parts) > 1 or not elsewhere):
        hint = f"did you mean {'.'.join([*key, close[0], *parts[1:]])}?"
    elif elsewhere:
        hint = f"did you mean {' or '.join(elsewhere)}?"
    elif name == "learning_rate":
        hint = "did you mean optimizer.lr?"
    else:
        hint = suggest(name, section.model_fields, most=len(section.model_fields))
    return f"{prefix}{'.'.join(parts)} is not a setting; {hint}"


def _anchor(key: Key, kind: Any, value: Any, layer: Layer, source: str) -> Any:
    """Make the paths in a value absolute, so that the stored config means the same from any folder."""
    if isinstance(value, list):
        return [_anchor(key, kind, item, layer, source) for item in value]
    is_path = Path in options(kind) + item_types(kind)
    if is_path and value == "":  # which Path would take for the working folder
        raise InputError(f"{source}: {'.'.join(key)} is empty; give a path, or leave it out")
    if not value or not isinstance(value, str | os.PathLike):
        return value
    if key == ("out",):
        return os.path.expanduser(value)  # noqa: PTH111
    if is_path:
        return str(locate(value, layer.folders))
    file, _, name = str(value).rpartition(":")
    return f"{locate(file, layer.folders)}:{name}" if key in CODE_KEYS and file.endswith(".py") else value


def _refuse_repeats(entries: list[Entry]) -> None:
    """YAML itself cannot tell that `drop-last` is `drop_last`, or that `batch.size` is `size` under `batch`."""
    first: dict[Key, Entry] = {}
    for entry in entries:
        if not entry.opens and first.setdefault(entry.key, entry) is not entry:
            raise InputError(
                f"{entry.source}: {'.'.join(entry.key)} is given twice, here and at {first[entry.key].source}; keep one"
            )
