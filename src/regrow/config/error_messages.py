"""Turning pydantic's findings into a line each: where, which key, what it is, and a hint."""

import json
import re
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from regrow.base.names import suggest
from regrow.config.entries import Key
from regrow.config.fields import describe, entry_type, item_types, options, section_in
from regrow.config.section import Section
from regrow.config.yaml_reader import NUMBER_HINT

_MOST_LINES = 5
_LONGEST_VALUE = 60


def explain(error: ValidationError, schema: type[Section], tree: Mapping[str, Any], sources: Mapping[Key, str]) -> str:
    findings: dict[Key, list[ErrorDetails]] = {}
    for finding in error.errors():
        findings.setdefault(_descend(finding["loc"], schema, tree)[0], []).append(finding)

    lines = []
    for key, found in findings.items():
        _, value, kind, constraints = _descend(key, schema, tree)
        source = next(sources[key[:end]] for end in range(len(key), -1, -1) if key[:end] in sources)
        hint = _hint(found, value, kind, constraints)
        name, section = ".".join(key), section_in(kind)
        if section and isinstance(value, Mapping):
            lines.append(f"{source}: {name}: {hint}" if key else f"{source}: {hint}")
            continue
        if section:
            off = ", or null for none" if NoneType in options(kind) else ""
            hint = f"it is a section, so give its keys, such as {name}.{next(iter(section.model_fields))}{off}"
        lines.append(f"{source}: {name} is {_show(value)}; {hint}")
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "\n".join(lines[:_MOST_LINES] + more)


def _descend(location: Sequence[int | str], kind: Any, value: Any) -> tuple[Key, Any, Any, Sequence[Any]]:
    """The setting that a location lies in, with its value, type and constraints.

    A location goes on past the setting, to the index in a list or the branch of a union.
    """
    key: Key = ()
    constraints: Sequence[Any] = ()
    for part in map(str, location):
        if not isinstance(value, Mapping) or part not in value:
            break
        if section := section_in(kind):
            kind, constraints = section.model_fields[part].annotation, section.model_fields[part].metadata
        else:
            kind, constraints = entry_type(kind), ()
        key, value = (*key, part), value[part]
    return key, value, kind, constraints


def _hint(found: Sequence[ErrorDetails], value: Any, kind: Any, constraints: Sequence[Any]) -> str:
    for finding in found:
        if finding["type"] == "value_error":
            hint = str(finding["ctx"]["error"])
            return f"as the key, {hint}" if finding["loc"][-1:] == ("[key]",) else hint
        if finding["type"] == "missing" and isinstance(value, Mapping):
            return f"give {finding['loc'][-1]}"
    if isinstance(value, str):
        if "," in value and item_types(kind):
            return f"write a list in brackets, as [{value}]"
        if re.fullmatch(r"[-+\d.e]*\d,[-+\d,.e]+", value):
            return NUMBER_HINT
        if value.endswith("%") and float in options(kind):
            return "give a fraction, such as 0.1 for 10%"
        choices = [choice for option in options(kind) if get_origin(option) is Literal for choice in get_args(option)]
        if len(choices) > 1 and all(isinstance(choice, str) for choice in choices):
            return suggest(value.lower(), choices)
    return f"give {describe(kind, constraints)}"


def _show(value: Any) -> str:
    if value is None or value == "":
        return "empty"
    text = repr(value) if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
