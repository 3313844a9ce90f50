"""What the names of a user's files mean."""

import os
from collections.abc import Collection
from pathlib import Path

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
ZSTD_SUFFIXES = (".zst", ".zstd")


def is_clutter(name: str) -> bool:
    """What operating systems, editors and archivers leave beside the data."""
    return name.startswith(".") or name in _CLUTTER


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return plain_name(path.name).endswith(suffixes)


def files_named(folder: Path, names: Collection[str]) -> dict[str, Path]:
    """Those of the plain `names` that a folder has, in any letter case, and compressed if not as they are."""
    with os.scandir(folder) as entries:
        found = [entry.name for entry in entries if plain_name(entry.name) in names and entry.is_file()]
    return {plain_name(name): folder / name for name in sorted(found, key=lambda name: (-len(name), name))}


def plain_name(name: str) -> str:
    """In lower case, and without the suffix of gzip or zstd."""
    name = name.lower()
    return name.rpartition(".")[0] if name.endswith((".gz", *ZSTD_SUFFIXES)) else name


def existing(name: str | os.PathLike[str]) -> Path | None:
    """The path that a text names, if anything is there. It may be any text, even one that `Path` would raise on."""
    path = os.path.expanduser(name)  # noqa: PTH111
    return Path(path) if os.path.exists(path) else None  # noqa: PTH110
