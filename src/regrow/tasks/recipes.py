"""From whatever a user calls a recipe to a checked config."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from regrow.base.errors import InputError
from regrow.config.entries import CODE_KEYS, Key
from regrow.config.layers import Layer, built_in_recipes, recipe_layer, with_bases
from regrow.config.loader import code_named, load
from regrow.config.schema import Config
from regrow.tasks.registry import schema_for

Objects = Mapping[str, object]
"""The functions, rules and callbacks that were given as they are, by the names that stand for them in the config."""
NO_OBJECTS: Objects = MappingProxyType({})


@dataclass(frozen=True)
class Recipe:
    """`name` goes into the default run folder's."""

    name: str
    config: Config
    objects: Objects


def resolve(
    recipe: Config | Mapping[str, Any] | str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Recipe:
    """A built-in recipe, a file, a mapping or a Config, with `overrides` by dotted key laid over it."""
    objects: dict[str, object] = {}
    if isinstance(recipe, Config):
        recipe = recipe.model_dump(mode="json", exclude_unset=True, serialize_as_any=True)
    if isinstance(recipe, Mapping):
        top = Layer("the config", _with_names(recipe, objects))
    elif isinstance(recipe, str | os.PathLike):
        top = recipe_layer(recipe)
    else:
        raise InputError(f"a recipe is a built-in name, a file, a mapping or a Config, not a {type(recipe).__name__}")
    layers = with_bases(top)
    config = load(layers, Layer("overrides", _with_names(overrides or {}, objects)), schema_for)
    named = {*code_named(config).values(), *config.callbacks}
    return Recipe(_name(layers, config), config, {name: objects[name] for name in named & objects.keys()})


def stored_config(plain: Mapping[str, Any], overrides: Mapping[str, Any] | None = None, *, trust_code: bool) -> Config:
    """A checkpoint's config. Whoever wrote the checkpoint chose the code that it names, so that needs trust."""
    config = load([Layer("the checkpoint's config", plain)], Layer("overrides", overrides or {}), schema_for)
    if not trust_code and (code := code_named(config)):
        named = " and ".join(f"{key} is {value!r}" for key, value in code.items())
        raise InputError(
            f"this checkpoint names Python code: {named}. "
            "If you trust it, pass --trust-code (from Python, trust_code=True)"
        )
    return config


def for_another_job(plain: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's config, without what tied its run to a machine: the layout, the device and the logging."""
    kept = {key: value for key, value in plain.items() if key not in ("layout", "log", "out")}
    if isinstance(compute := kept.get("compute"), Mapping):
        kept["compute"] = {key: value for key, value in compute.items() if key not in ("device", "compile")}
    return kept


def summaries() -> dict[str, str]:
    """Each built-in recipe's name, and the comment on its first line."""
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("#").strip()
        for name, path in built_in_recipes().items()
    }


def _with_names(settings: Mapping[str, Any], objects: dict[str, object], above: Key = ()) -> dict[str, Any]:
    """The settings with a name in place of each function, rule or callback, which goes into `objects`."""
    named = dict(settings)
    for name, value in settings.items():
        key = (*above, *str(name).split("."))
        if key in CODE_KEYS:
            is_list = isinstance(value, list | tuple)
            named[name] = [_name_for(item, objects) for item in value] if is_list else _name_for(value, objects)
        elif isinstance(value, Mapping) and any(known[:-1] == key for known in CODE_KEYS):
            named[name] = _with_names(value, objects, key)
    return named


def _name_for(value: Any, objects: dict[str, object]) -> Any:
    if value is None or isinstance(value, str | os.PathLike | int | float | Mapping):
        return value
    code = getattr(value, "func", value)  # a partial goes by the function that it wraps
    name = f"{code.__module__}:{getattr(code, '__qualname__', type(code).__name__)}"
    while objects.setdefault(name, value) is not value:
        name += "'"
    return name


def _name(layers: list[Layer], config: Config) -> str:
    """The name of the topmost recipe file, or else the last word of the task."""
    files = [layer.file.stem for layer in layers if layer.file]
    return (files or re.findall(r"\w+", config.task) or ["task"])[-1]
