"""The image files under a folder. A long list is made once, and kept for as long as no folder in it changes."""

import logging
import os
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regrow.base.cache import cache_folder, cache_key, exclusive
from regrow.base.errors import InputError
from regrow.runs.durable import atomically
from regrow.tasks.image.decoding import SUFFIXES
from regrow.tasks.paths import is_clutter

WORTH_CACHING = 50_000
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems

log = logging.getLogger("regrow")


class Listing(NamedTuple):
    """Paths are bytes, relative to the root, in an order that no file system changes."""

    names: np.ndarray
    sizes: np.ndarray
    folders: np.ndarray
    counts: np.ndarray
    """How many of the names lie in each folder itself."""
    changed: np.ndarray
    """When each folder last gained, lost or renamed an entry."""


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_clutter(name)


def list_images(root: Path) -> Listing:
    file = cache_folder("images") / f"index-{cache_key(root.resolve(), SUFFIXES)}.npz"
    with exclusive(file):
        if stored := _stored(file, root):
            return stored
        started, listing = time.time_ns(), walk(root)
        # A folder that changed just now could change again within the same tick, unnoticed.
        if len(listing.names) >= WORTH_CACHING and listing.changed.max() < started - _CLOCK_TICK_NS:
            with atomically(file) as partial, partial.open("wb") as stream:
                np.savez(stream, **listing._asdict())
            log.info("Indexed %s images under %s; later runs reuse the index.", f"{len(listing.names):,}", root)
        return listing


def walk(root: Path) -> Listing:
    """Links are followed, except in a circle."""
    names: list[bytes] = []
    sizes: list[int] = []
    folders: list[tuple[bytes, int, int]] = []

    def visit(prefix: str, above: frozenset[tuple[int, int]]) -> None:
        status = (root / prefix).stat()
        if (identity := (status.st_dev, status.st_ino)) in above:
            return
        with os.scandir(root / prefix) as found:
            entries = sorted((entry for entry in found if not is_clutter(entry.name)), key=lambda entry: entry.name)
        files = [entry for entry in entries if is_image(entry.name) and (entry.is_file() or _is_dangling(entry))]
        names.extend(os.fsencode(prefix + file.name) for file in files)
        sizes.extend(file.stat().st_size if file.is_file() else 0 for file in files)
        folders.append((os.fsencode(prefix), len(files), status.st_mtime_ns))
        for entry in entries:
            if entry.is_dir():
                visit(f"{prefix}{entry.name}/", above | {identity})

    try:
        visit("", frozenset())
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return Listing(np.array(names, bytes), np.array(sizes, np.int64), *map(np.array, zip(*folders, strict=True)))


def _is_dangling(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not Path(entry).exists()


def _stored(file: Path, root: Path) -> Listing | None:
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(file) as arrays:
        now = [(root / os.fsdecode(folder)).stat().st_mtime_ns for folder in arrays["folders"]]
        if now == arrays["changed"].tolist():
            return Listing(*(arrays[key] for key in Listing._fields))
    return None
