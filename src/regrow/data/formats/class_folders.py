"""Class folders: a folder for each class, with its images anywhere below it."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from regrow.base.errors import InputError
from regrow.data.cache import cache_folder, cache_key, exclusive
from regrow.data.content import file_digests, in_threads
from regrow.data.formats.images import Unreadable, is_image, read_image, walk
from regrow.data.formats.labelled import InFiles
from regrow.data.paths import is_clutter
from regrow.runs.durable import write_text

_TRAIN, _VAL = ("train", "training"), ("val", "valid", "validation", "test", "testing")

log = logging.getLogger("regrow")


def find_class_folders(folder: Path) -> tuple[Path | None, Path | None]:
    """The folders that hold the training and the validation classes. Without such a division, all is for training."""
    children = subfolders(folder)
    named = {child.name.lower(): child for child in children}
    before, after = _affixes(named)
    train, val = ([child for word in words if (child := named.get(before + word + after))] for words in (_TRAIN, _VAL))
    others = [child for child in children if child not in train + val]
    # A folder that has images of its own is a class, even if that class is `train`.
    divided_train, divided_val = (next(filter(_holds_classes, each), None) for each in (train, val))
    if divided_train and val and not divided_val:
        log.warning("%s has no class folders, so it cannot serve for validation.", val[0])
    if divided_train or divided_val:
        if unused := [child.name for child in others if _holds_images(child)]:
            log.warning("Left out of %s, as neither training nor validation data: %.200s.", folder, ", ".join(unused))
        return _unwrapped(divided_train), _unwrapped(divided_val)
    if len(children) == 1 and not _has_images(children[0]):
        return find_class_folders(children[0])
    if len(train + val) > 1 and not any(map(_holds_images, others)):
        return None, None
    return (folder if _holds_classes(folder) else None), None


def read_class_folders(root: Path) -> InFiles:
    listing = walk(root)
    owners = [class_name(os.fsdecode(folder).partition("/")[0]) for folder in listing.folders]
    classes = sorted({owner for owner, count in zip(owners, listing.counts, strict=True) if owner and count})
    index_of = {name: index for index, name in enumerate(classes)}
    labels = torch.from_numpy(np.repeat([index_of.get(owner, -1) for owner in owners], listing.counts))
    homes = np.zeros(len(labels), np.uint8)
    images = InFiles(str(root), labels, tuple(classes), (root,), homes, listing.names)
    if loose := listing.counts[0]:
        log.warning("Left out, as they are in no class folder: %d of the images, such as %s.", loose, images.path(0))
        return images.subset(labels >= 0)
    return images


def class_name(name: str) -> str:
    """One spelling of a name, which macOS writes with its accents apart, and old archives in other encodings."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def without_damaged(images: InFiles) -> InFiles:
    """Damaged files are found before the run, so that its batches are whole and the same on every layout."""
    paths = images.paths()
    can_open = [os.access(path, os.R_OK) for path in paths]
    file = cache_folder("images") / f"damaged-{cache_key(can_open, file_digests(compress(paths, can_open)))}.json"
    with exclusive(file):
        suspects = None
        with suppress(OSError, ValueError):
            suspects = json.loads(file.read_bytes())
        if suspects is None:
            log.info("Checking %s images in %s, once.", f"{len(images.labels):,}", images.origin)
        damaged = _damage(images, list(range(len(images.labels))) if suspects is None else suspects)
        if suspects is None:
            write_text(file, json.dumps(list(damaged)))
    if len(damaged) == len(images.labels):
        raise InputError(f"no image in {images.origin} can be read; for one, {damaged[0]}")
    if damaged:
        listed = "".join(f"\n  {fault}" for fault in list(damaged.values())[:10])
        log.warning("Skipped %d of %d images in %s:%s", len(damaged), len(images.labels), images.origin, listed)
    keep = torch.ones(len(images.labels), dtype=torch.bool)
    keep[list(damaged)] = False
    return images.subset(keep)


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not is_clutter(entry.name))


def _damage(images: InFiles, indices: list[int]) -> dict[int, str]:
    def fault(index: int) -> str | None:
        try:
            read_image(images.path(index), least_side=1)
        except Unreadable as error:
            return str(error)
        return None

    faults = in_threads(fault, indices, os.cpu_count())
    return {index: text for index, text in zip(indices, faults, strict=True) if text}


def _affixes(names: Collection[str]) -> tuple[str, str]:
    """The prefix and suffix that the training and validation folders share, as `seg_train` and `seg_test` do."""
    for name in sorted(names, key=len):
        found = re.fullmatch(r"(.*?)train(?:ing)?(.*)", name)
        if found and (name in _TRAIN or any(found[1] + word + found[2] in names for word in _VAL)):
            return found[1], found[2]
    return "", ""


def _unwrapped(folder: Path | None) -> Path | None:
    """Unzipping `train.zip` often gives `train/train`."""
    if folder and subfolders(folder) == [inner := folder / folder.name] and _holds_classes(inner):
        return inner
    return folder


def _has_images(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(is_image(entry.name) for entry in entries)


def _holds_images(folder: Path) -> bool:
    """Whether there is an image at any depth below it."""
    for _, below, files in os.walk(folder):
        below[:] = [name for name in below if not is_clutter(name)]
        if any(map(is_image, files)):
            return True
    return False


def _holds_classes(folder: Path) -> bool:
    return any(map(_holds_images, subfolders(folder)))
