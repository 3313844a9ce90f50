"""Which classes a model has, and which of them each class of the data is."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.data.formats.class_folders import class_name
from regrow.data.formats.labelled import Images, classes_seen, numbered, relabelled
from regrow.data.formats.text import whole_text
from regrow.tasks.image.model import Start
from regrow.tasks.image.sources import Splits

_MOST_CLASSES = 1 << 20
_SYNSET = re.compile(r"n\d{8}")
_IMAGENET = {0: ("n01440764", "tench"), 1: ("n01443537", "goldfish"), 999: ("n15075141", "toilet")}


class ClassMap(NamedTuple):
    path: Path
    index_of: dict[str, int]


class Classes(NamedTuple):
    """The model's class `names`, and the index among them of each of the data's."""

    names: tuple[str, ...]
    index_of: dict[str, int]
    are_known: bool
    """They are those of the head that the model already has."""


def choose_classes(splits: Splits, class_map: ClassMap | None, start: Start) -> Classes:
    """The classes of the model's head if the data's are known to be among them, and otherwise the data's own."""
    images = splits.train or splits.val
    assert images
    seen = list(dict.fromkeys(name for part in splits if part for name in classes_seen(part)))
    known = start.classes
    fixed = start.is_stored or bool(known and not splits.train)  # the head cannot be replaced
    if class_map:
        own = _mapped(class_map, seen)
        is_partial = len(own.names) > len(set(own.index_of.values()))
        fits = len(own.names) == len(known) or (len(own.names) < len(known) and (fixed or is_partial))
        is_meant = not _contradicts(own.index_of, known) and (is_partial or _could_name(own.index_of, known))
        if fits and (fixed or is_meant):
            return Classes(known, own.index_of, True)
    else:
        own, as_many = Classes(images.classes, _indices(images.classes), False), len(images.classes) == len(known)
        by_name = _indices(known)
        by_number = {} if any(map(str.isdecimal, known)) else _indices(numbered(len(known)))
        for index_of in (by_name, by_number) if fixed else (by_name,) if as_many else ():
            is_among = all(name in index_of for name in seen)
            if is_among and (fixed or not _are_nameless(known) or _trained_on(relabelled(images, known), start)):
                return Classes(known, index_of, True)
        # Version 0.1 matched nameless classes by their order, and its runs must resume with the labels that they had.
        is_former = start.is_stored and start.former_seed is not None
        by_order = is_former and any(_are_nameless(each) or _are_synsets(each) for each in (own.names, known))
        if as_many and (by_order or (_are_imagenets(own.names) and _are_imagenets(known))):
            return Classes(known, own.index_of, True)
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
            raise InputError(
                f"data.class_map: {path} gives {name!r:.80} the index {index!r:.80}; "
                f"give a whole number from 0 to {_MOST_CLASSES - 1:,}"
            )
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


def _contradicts(index_of: dict[str, int], known: Sequence[str]) -> bool:
    """Whether a class map gives one of the head's own classes another index, so that it cannot be meant for it."""
    names = set() if _are_nameless(known) else set(known)
    return any(name in names and known[index] != name for name, index in index_of.items())


def _could_name(index_of: dict[str, int], known: Sequence[str]) -> bool:
    """Whether a map of every index could mean the head's classes. To have as many classes is not enough."""
    if _are_nameless(known) or _are_synsets(list(index_of)):
        return True
    return all(index_of.get(name) == index for index, name in enumerate(known))


def _trained_on(images: Images, start: Start) -> bool:
    return bool(start.data) and (images.fingerprint() in start.data or images.former_fingerprint() in start.data)


def _are_nameless(names: Sequence[str]) -> bool:
    """Numbers or transformers' placeholders, which unrelated data sets have in common."""
    return {name.removeprefix("LABEL_") for name in names} == set(numbered(len(names)))


def _are_synsets(names: Sequence[str]) -> bool:
    return len(names) == 1000 and all(map(_SYNSET.fullmatch, names))


def _are_imagenets(names: Sequence[str]) -> bool:
    """ImageNet's 1,000 classes in their usual order, as synsets or in words."""
    return len(names) == 1000 and all(names[index].startswith(forms) for index, forms in _IMAGENET.items())
