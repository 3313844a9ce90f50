"""Which classes a model has, and which of them each class of the data is."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.tasks.image.folders import class_name
from regrow.tasks.image.images import classes_seen, numbered
from regrow.tasks.image.sources import Splits
from regrow.tasks.language.decoding import whole_text

_MOST_CLASSES = 1 << 20
_SYNSET = re.compile(r"n\d{8}")


class ClassMap(NamedTuple):
    path: Path
    index_of: dict[str, int]


class Classes(NamedTuple):
    """The model's class `names`, and the index among them of each of the data's."""

    names: tuple[str, ...]
    index_of: dict[str, int]
    are_known: bool
    """They are those of the head that the model already has."""


def choose_classes(splits: Splits, class_map: ClassMap | None, known: Sequence[str], *, fixed: bool) -> Classes:
    """`known` are the classes of a trained head, if there is one. Unless it is `fixed`, it may make way for another."""
    images = splits.train or splits.val
    assert images
    seen = list(dict.fromkeys(name for part in splits if part for name in classes_seen(part)))
    fixed = fixed or bool(known and not splits.train)
    if class_map:
        own = _mapped(class_map, seen)
        is_partial = len(own.names) > len(set(own.index_of.values()))
        if len(own.names) == len(known) or (len(own.names) < len(known) and (fixed or is_partial)):
            return Classes(tuple(known), own.index_of, True)
    else:
        own, as_many = Classes(images.classes, _indices(images.classes), False), len(images.classes) == len(known)
        by_number = {} if any(map(str.isdecimal, known)) else _indices(numbered(len(known)))
        for index_of in (_indices(known), by_number) if fixed or as_many else ():
            if all(name in index_of for name in seen):
                return Classes(tuple(known), index_of, True)
        if as_many and _say_nothing(known) and not fixed:
            return own._replace(are_known=True)
        if as_many and (_say_nothing(own.names) or _say_nothing(known)):
            return Classes(tuple(known), own.index_of, True)
    if fixed:
        source = class_map.path if class_map else images.origin
        stranger = next((name for name in seen if name not in known), seen[0])
        raise InputError(
            f"the model has {len(known):,} classes, and those of {source}, such as {stranger!r}, "
            "are not among them; give data.class_map, a JSON file from each folder's name to the model's index"
        )
    if len(own.names) < 2:
        raise InputError(f"{images.origin} has only the class {own.names[0]!r}; give a folder for each of two or more")
    return own


def read_class_map(path: Path) -> ClassMap:
    form = 'write {"folder name": index, ...}, counting from 0'

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        counts = Counter(class_name(name) for name, _ in pairs)
        if len(counts) < len(pairs):
            raise ValueError(f"{counts.most_common(1)[0][0]!r:.80} is given twice")
        return {class_name(name): value for name, value in pairs}

    try:
        found = json.loads(whole_text(path), object_pairs_hook=without_repeats)
    except InputError as error:
        raise InputError(f"data.class_map: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"data.class_map: {path} cannot be read as JSON ({error}); {form}") from None
    if not isinstance(found, dict) or not found:
        raise InputError(f"data.class_map: {path} names no classes; {form}")
    for name, index in found.items():
        if type(index) not in (int, float) or not 0 <= index < _MOST_CLASSES or index % 1:
            raise InputError(f"data.class_map: {path} gives {name!r:.80} the index {index!r:.80}; {form}")
    return ClassMap(path, {name: int(index) for name, index in found.items()})


def _mapped(class_map: ClassMap, seen: Sequence[str]) -> Classes:
    """An index goes by the name of its first folder, or else by its number."""
    path, index_of = class_map
    if missing := next((name for name in seen if name not in index_of), None):
        raise InputError(f"{path} has no index for the class {missing!r}; {suggest(missing, index_of)}")
    by_index = {index: name for name, index in reversed(index_of.items())}
    return Classes(tuple(by_index.get(index, str(index)) for index in range(max(by_index) + 1)), index_of, False)


def _indices(names: Sequence[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _say_nothing(names: Sequence[str]) -> bool:
    """Whether only their order tells what they are: numbers, transformers' placeholders, or ImageNet's synsets."""
    is_numbered = tuple(name.removeprefix("LABEL_") for name in names) == numbered(len(names))
    return is_numbered or (len(names) == 1000 and all(map(_SYNSET.fullmatch, names)))
