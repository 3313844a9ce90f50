"""A sweep's grid: the checked recipe of each run, and the folder that it goes in."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from itertools import combinations, islice, product
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.config.entries import Entry, Key, entries_of
from regrow.config.identity import recipe_of, settings_label
from regrow.config.layers import Layer
from regrow.config.schema import Config
from regrow.tasks.recipes import Recipe, resolve

MOST_RUNS = 1000

_LONGEST_PART, _LONGEST_NAME = 60, 200
_PLAIN_KEY = re.compile(r"[a-z0-9_.]+")
_PLAIN_WORD = re.compile(r"(?!(true|false|null)$)[a-z][a-z0-9_-]*")  # in lower case, since some disks ignore case

Source = Config | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Point:
    """One run. `settings` are the varied ones as its config has them, however they were spelled."""

    recipe: Recipe
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        """The name of the run's folder. It depends on `settings` alone, so it stays the same when the grid grows."""
        keys = sorted(self.settings, key=lambda key: (key == "seed", key))
        name = ",".join(_name_part(key, self.settings[key]) for key in keys)
        return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{_digest(name)}"

    @property
    def unseeded(self) -> dict[str, Any]:
        """The varied settings without the seed. Runs that share them are pooled."""
        return {key: value for key, value in self.settings.items() if key != "seed"}


def make_grid(
    config: Source, vary: Mapping[str, Iterable[Any]], overrides: Mapping[str, Any]
) -> tuple[Path, list[Point]]:
    """The sweep's folder, and its runs. The last key changes fastest. Nothing is written."""
    lists = _value_lists(vary)
    points: dict[str, tuple[Point, dict[str, Any]]] = {}
    for values in product(*lists.values()):
        given = dict(zip(lists, values, strict=True))
        point = _point(config, overrides, given)
        first, spelled = points.setdefault(point.name, (point, given))
        if first is not point:
            raise InputError(
                f"--vary gives the same run twice, as {settings_label(spelled)} and as {settings_label(given)}; "
                "give each value once"
            )
    grid = [point for point, _ in points.values()]
    return grid[0].recipe.config.out or _default_out(config, overrides, grid[0]), grid


def _value_lists(vary: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    if not isinstance(vary, Mapping) or not vary:
        raise InputError('a sweep needs a setting to vary; give --vary seed=0,1 (from Python, vary={"seed": [0, 1]})')
    lists = {}
    for key, values in vary.items():
        if key == "out":
            raise InputError("out cannot be varied, since the sweep names each run's folder; give one --out for all")
        if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
            raise InputError(f"--vary {key} is a {type(values).__name__}; give a list of values")
        lists[key] = list(islice(values, MOST_RUNS + 1))
        if not lists[key]:
            raise InputError(f"--vary {key} has no values; give at least one")
    if math.prod(map(len, lists.values())) > MOST_RUNS:
        raise InputError(f"the grid has more than {MOST_RUNS:,} runs; give fewer values, or split it into several")
    return lists


def _point(config: Source, overrides: Mapping[str, Any], given: Mapping[str, Any]) -> Point:
    try:
        recipe = resolve(config, {**overrides, **given})
    except InputError as error:
        raise InputError(f"in the run with {settings_label(given):.300}: {error}") from None
    schema, plain = type(recipe.config), recipe.config.plain()
    varied = [entries_of(Layer("--vary", {key: value}), schema) for key, value in given.items()]
    _refuse_overlap(varied, entries_of(Layer("overrides", overrides), schema))
    return Point(recipe, {".".join(entries[0].key): _varied_value(plain, entries) for entries in varied})


def _refuse_overlap(varied: list[list[Entry]], fixed: list[Entry]) -> None:
    for outer, inner in combinations(sorted(entries[0].key for entries in varied), 2):
        if inner[: len(outer)] == outer:
            raise InputError(f"{'.'.join(inner)} is varied twice; give all its values in one --vary")
    both = {entry.key for entries in varied for entry in entries if not entry.opens}
    if both := both & {entry.key for entry in fixed if not entry.opens}:
        raise InputError(f"{'.'.join(min(both))} is both varied and set for every run; give only one of the two")


def _varied_value(plain: Mapping[str, Any], entries: list[Entry]) -> Any:
    """A whole section may be varied. Its value is then the keys that were given, without those of the recipe."""
    first, *inner = entries
    if not first.opens:
        return _checked_value(plain, first)
    return {".".join(each.key[len(first.key) :]): _checked_value(plain, each) for each in inner if not each.opens}


def _checked_value(plain: Any, entry: Entry) -> Any:
    for part in entry.key:
        if not isinstance(plain, Mapping) or part not in plain:  # `schedule.table` respells its keys
            return entry.value
        plain = plain[part]
    return plain


def _default_out(config: Source, overrides: Mapping[str, Any], first: Point) -> Path:
    """It depends on the varied keys but not on their values, so a grid that has grown comes back to it."""
    try:
        base = resolve(config, overrides)
    except InputError:  # the recipe is complete only with a varied key
        base = first.recipe
    shared = _without(recipe_of(base.config), set(first.settings))
    return Path("runs", f"{base.name}-sweep-{_digest([shared, sorted(first.settings)])}")


def _without(tree: Mapping[str, Any], keys: set[str], above: Key = ()) -> dict[str, Any]:
    kept = {
        name: _without(value, keys, (*above, name)) if isinstance(value, Mapping) else value
        for name, value in tree.items()
        if ".".join((*above, name)) not in keys
    }
    return {name: value for name, value in kept.items() if value != {}}


def _name_part(key: str, value: Any) -> str:
    """`key=value`. Where that would be long or unsafe in a path, it is simplified, and a hash keeps it distinct."""
    text = json.dumps(value, sort_keys=True, ensure_ascii=False)
    is_plain = _PLAIN_WORD.fullmatch(value) if isinstance(value, str) else not isinstance(value, list | dict)
    part = f"{key}={value if isinstance(value, str) else text}"
    if is_plain and _PLAIN_KEY.fullmatch(key) and len(part) <= _LONGEST_PART:
        return part
    text = re.sub(r'"/[^"]*/', "", text)  # of an absolute path, only the last name
    part = "=".join("-".join(re.findall(r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*", each)) for each in (key, text))
    return f"{part[:_LONGEST_PART]}~{_digest([key, value])}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
