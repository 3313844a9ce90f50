"""What the schema says about its settings, for the loader, its messages, `--help` and the reference page."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ByteSize, JsonValue
from pydantic.fields import FieldInfo

from regrow.config.section import Section

_NOUNS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    ByteSize: "a size",
    NoneType: "null",
    JsonValue: "text, a finite number, true or false, a list or a mapping",
}
_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}


def options(annotation: Any) -> list[Any]:
    """The alternatives that a type allows, without their validators."""
    if get_origin(annotation) is Annotated:
        return options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    return [annotation]


def section_in(annotation: Any) -> type[Section] | None:
    """The section that a setting of this type may be."""
    return next((kind for kind in options(annotation) if isinstance(kind, type) and issubclass(kind, Section)), None)


def entry_type(annotation: Any) -> Any:
    """The type of a mapping's values, or None if this type is no mapping."""
    if annotation is JsonValue:
        return JsonValue
    return next((get_args(kind)[1] for kind in options(annotation) if get_origin(kind) is dict), None)


def item_types(annotation: Any) -> list[Any]:
    """What the items may be, if this type allows a list."""
    lists = [kind for kind in options(annotation) if get_origin(kind) in (tuple, list)]
    return [option for kind in lists for item in get_args(kind) if item is not ... for option in options(item)]


def settings(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting under a section, by its dotted key."""
    for name, field in section.model_fields.items():
        inner = section_in(field.annotation)
        if inner:
            yield from settings(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def describe(annotation: Any, constraints: Iterable[Any] = ()) -> str:
    """What a setting takes, in words: `a whole number > 0 or null`."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        nested = [each for extra in parts[1:] for each in getattr(extra, "metadata", [extra])]
        return describe(parts[0], [*constraints, *nested])
    if origin in (Union, UnionType):
        if set(parts) == {int, str}:
            return "a length"
        return _one_of([word for part in parts for word in _alternatives(part, constraints)])
    if origin is Literal:
        return _one_of(_alternatives(annotation, constraints))
    if origin in (tuple, list):
        length = "" if origin is list or ... in parts else f" of {len(parts)}"
        return f"a list{length} (each {describe(parts[0])})"
    if origin is dict:
        return "a mapping" if parts[1] is JsonValue else f"a mapping (each value {describe(parts[1])})"
    if section := section_in(annotation):
        return f"a mapping with {_one_of(list(section.model_fields))}"
    if annotation not in (int, float):
        return _NOUNS.get(annotation, "a value")
    bounds = [
        f"{word} {getattr(each, key):g}" for key, word in _BOUNDS.items() for each in constraints if hasattr(each, key)
    ]
    return f"{_NOUNS[annotation]} {' and '.join(bounds)}".strip()


def _alternatives(annotation: Any, constraints: Iterable[Any]) -> list[str]:
    if get_origin(annotation) is Literal:
        return [str(choice) for choice in get_args(annotation)]
    return [describe(annotation, constraints)]


def _one_of(words: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))
