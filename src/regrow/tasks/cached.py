"""Folders in the cache that are made once for each version of their source."""

import shutil
from collections.abc import Callable
from pathlib import Path

from regrow.base.cache import exclusive
from regrow.runs.durable import explaining_failure, sync


def cached(home: Path, version: str, name: str, write: Callable[[Path], object], *, synced: bool = True) -> Path:
    """The folder that `write` fills, which appears whole or not at all. Making it removes `home`'s other versions.

    Unless `synced`, that does not hold across a power cut, which spares waiting for each of a million small files.
    """
    entry, unfinished = home / version / name, home / "partial"
    if entry.exists():
        return entry
    with exclusive(home), explaining_failure(entry):
        if entry.exists():  # another process may have made it while this one waited
            return entry
        for stale in set(home.iterdir()) - {entry.parent}:
            shutil.rmtree(stale, ignore_errors=True)
        try:
            unfinished.mkdir()
            write(unfinished)
            for written in [*unfinished.iterdir(), unfinished] if synced else ():
                sync(written)
            entry.parent.mkdir(exist_ok=True)
            return unfinished.rename(entry)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
