"""The image files under a folder."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regrow.base.errors import InputError
from regrow.data.paths import is_clutter
from regrow.tasks.image.decoding import SUFFIXES


class Listing(NamedTuple):
    """Paths are bytes, relative to the root, in an order that no file system changes."""

    names: np.ndarray
    folders: np.ndarray
    counts: np.ndarray
    """How many of the names lie in each folder itself."""


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_clutter(name)


def walk(root: Path) -> Listing:
    """Links are followed, except in a circle."""
    names: list[bytes] = []
    folders: list[tuple[bytes, int]] = []

    def visit(prefix: str, above: frozenset[tuple[int, int]]) -> None:
        status = (root / prefix).stat()
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        with os.scandir(root / prefix) as found:
            entries = sorted((entry for entry in found if not is_clutter(entry.name)), key=lambda entry: entry.name)
        files = [entry for entry in entries if is_image(entry.name) and (entry.is_file() or _is_dangling(entry))]
        names.extend(os.fsencode(prefix + file.name) for file in files)
        folders.append((os.fsencode(prefix), len(files)))
        for entry in entries:
            if entry.is_dir():
                visit(f"{prefix}{entry.name}/", above | {identity})

    try:
        visit("", frozenset())
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return Listing(np.array(names, bytes), *map(np.array, zip(*folders, strict=True)))


def _is_dangling(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not Path(entry).exists()
