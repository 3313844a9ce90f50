"""What makes two runs the same run: the settings that decide the weights, wherever the files lie."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from regrow.config.entries import CODE_KEYS
from regrow.config.schema import Config

RECIPE_KEYS = (
    "task",
    "seed",
    "model",
    "data",
    "batch",
    "train",
    "optimizer",
    "schedule",
    "precision",
    "sparsity",
    "distill",
)
DATA_PLACES = ("path", "val_path", "class_map")

_DEFAULT = object()


def recipe_of(config: Config) -> dict[str, Any]:
    """The recipe's settings that differ from their defaults, so that a later release's new keys change nothing."""
    recipe = config.model_dump(
        mode="json",
        include=set(RECIPE_KEYS),
        exclude={"data": set(DATA_PLACES)},
        exclude_defaults=True,
        serialize_as_any=True,
    )
    for *sections, key in CODE_KEYS:
        holder = recipe.get(sections[0], {}) if sections else recipe
        if key in holder:
            holder[key] = Path(holder[key]).name
    # `sparsity` alone means something when empty: the model's own sparse layers regrow.
    return {key: value for key, value in recipe.items() if value != {} or key == "sparsity"}


def recipe_hash(config: Config, *more: str) -> str:
    """Eight hex digits that stand for the recipe, and for whatever `more` tells runs apart."""
    return hashlib.sha256(json.dumps([recipe_of(config), *more], sort_keys=True).encode()).hexdigest()[:8]


def differences(plain_a: Mapping[str, Any], plain_b: Mapping[str, Any]) -> list[str]:
    """A line for each setting that differs, such as `optimizer.lr: 0.1 against 0.2`."""
    return list(_differences("", plain_a, plain_b))


def _differences(key: str, a: Any, b: Any) -> Iterator[str]:
    tables: list[Any] = [{} if side is _DEFAULT else side for side in (a, b)]
    if all(isinstance(table, Mapping) for table in tables) and any(tables):
        for name in {**tables[0], **tables[1]}:
            yield from _differences(f"{key}.{name}" if key else name, *(table.get(name, _DEFAULT) for table in tables))
    elif a != b:
        yield f"{key}: {value_text(a)} against {value_text(b)}"


def value_text(value: Any) -> str:
    """A setting's value as messages and tables show it: text as it is, and anything else as JSON."""
    if value is _DEFAULT:
        return "the default"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def settings_label(settings: Mapping[str, Any]) -> str:
    """Such as `optimizer.lr=0.1, seed=2`."""
    return ", ".join(f"{key}={value_text(value)}" for key, value in settings.items())
