"""Laying each layer over the one before, and checking the result against the task's schema."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from regrow.base.errors import InputError
from regrow.config.entries import CODE_KEYS, Entry, Key, entries_of
from regrow.config.error_messages import explain
from regrow.config.fields import section_in
from regrow.config.layers import Layer
from regrow.config.schema import Config
from regrow.config.section import ChoiceSection
from regrow.config.yaml_reader import interpret

# Keys that say the same thing in different ways. Where they disagree, the later layer wins.
_RIVALS = {"train": ("epochs", "steps"), "layout": ("stages", "split", "placement")}


def load(recipes: Sequence[Layer], overrides: Layer, schema_for: Callable[[str], type[Config]]) -> Config:
    """The config that these layers describe. `recipes` is a recipe after its bases."""
    layers = [*recipes, overrides]
    schemas = list(_schemas(layers, schema_for))
    schema = schemas[-1]
    if schema is None:
        raise InputError(f"{recipes[-1].name} names no task; add `task: image`, `task: my_file.py:make` or a `base`")

    tree: dict[str, Any] = {}
    sources: dict[Key, str] = {(): recipes[-1].name}
    for layer, its_schema in zip(layers, schemas, strict=True):
        leave_out: Key = () if layer is overrides else ("base",)
        if layer is not overrides and layer is not recipes[-1]:
            leave_out += ("out",)  # two recipes cannot share a run folder
        if its_schema not in (None, schema):
            leave_out += ("model", "data")  # they were written for another task
        entries = entries_of(layer, schema, leave_out)
        for entry in entries:
            _put(tree, entry)
            sources |= {entry.key[: end + 1]: entry.source for end in range(len(entry.key))}
        _drop_outdated(tree, {entry.key for entry in entries}, schema)
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error, schema, tree, sources)) from None


def code_named(config: Config) -> dict[str, str]:
    """The settings that name Python code which decides the weights, by dotted key."""
    found = {}
    for key in CODE_KEYS:
        value: Any = config
        for part in key:
            value = getattr(value, part, None)
        if isinstance(value, str) and ":" in value:
            found[".".join(key)] = value
    return found


def _schemas(layers: Sequence[Layer], schema_for: Callable[[str], type[Config]]) -> Iterator[type[Config] | None]:
    """The schema that each layer was written for, and None until one has named a task."""
    schema = None
    for layer in layers:
        for key, value in layer.settings.items():
            if key == "task":
                try:
                    schema = schema_for(str(interpret(value, str) or ""))
                except InputError as error:
                    raise InputError(f"{layer.source(layer.settings, key)}: {error}") from None
        yield schema


def _put(tree: dict[str, Any], entry: Entry) -> None:
    for part in entry.key if entry.opens else entry.key[:-1]:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    if not entry.opens:
        tree[entry.key[-1]] = entry.value


def _drop_outdated(tree: dict[str, Any], given: set[Key], schema: type[Config]) -> None:
    """Forget the inherited keys that make no sense beside those just `given`."""
    for name, values in tree.items():
        section = section_in(schema.model_fields[name].annotation)
        if not section or not isinstance(values, dict):
            continue
        outdated: set[str] = set()
        if issubclass(section, ChoiceSection) and (name, "name") in given:
            outdated = values.keys() - section.keys_for(values.get("name", ""))
        elif any((name, key) in given for key in _RIVALS.get(name, ())):
            rivals = {key: values[key] for key in _RIVALS[name] if key in values}
            try:
                section.model_validate(rivals)
            except ValidationError:
                outdated = set(rivals)
        for key in outdated:
            if (name, key) not in given:
                del values[key]
