"""Where downloads and prepared data are kept between runs, and how processes take turns to fill it."""

import fcntl
import glob
import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from regrow.base.errors import InputError
from regrow.runs.durable import explaining_failure, sync

_UNFINISHED = "unfinished"

log = logging.getLogger("regrow")


def cache_folder(*parts: str) -> Path:
    """A folder, made if need be, under `$REGROW_CACHE` or else under `regrow` in the user's cache folder."""
    root = os.environ.get("REGROW_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "regrow")
    folder = Path(root, *parts).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    return folder


def cache_key(*parts: object) -> str:
    """A short name that stands for these values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@contextmanager
def exclusive(path: Path, waiting: str = "") -> Iterator[None]:
    """Wait until no other process is working on `path`, which need not exist. A dead process holds no lock.

    The lock is held on a file beside it, named `<path>.lock`. A process that has to wait logs `waiting`.
    """
    try:
        lock = path.with_name(f"{path.name}.lock").open("a")
    except OSError as error:
        raise _unwritable(path.parent, error) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting:
                log.info("%s", waiting)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"cannot write to the cache {folder}: {error.strerror}; set REGROW_CACHE to a folder of your own")


def cached(
    home: Path,
    version: str,
    name: str,
    write: Callable[[Path], object],
    *,
    synced: bool = True,
    resumable: bool = False,
    waiting: str = "",
) -> Path:
    """The folder that `write` fills, which appears whole or not at all. Making it removes `home`'s other versions.

    Unless `synced`, that does not hold across a power cut, which spares waiting for each of a million small files.
    If `resumable`, `write` finds what an interrupted call wrote, even for another version, and judges what still holds.
    What was begun under a name that differs only after its `@` is removed.
    """
    entry = home / version / name
    unfinished = home / _UNFINISHED / name if resumable else home / "partial"
    if entry.exists():
        return entry
    with exclusive(home, waiting), explaining_failure(entry):
        if entry.exists():  # another process may have made it while this one waited
            return entry
        superseded = home.glob(f"{_UNFINISHED}/{glob.escape(name.partition('@')[0])}@*")
        for stale in {*home.iterdir(), *superseded} - {entry.parent, home / _UNFINISHED, home / _UNFINISHED / name}:
            shutil.rmtree(stale, ignore_errors=True)
        try:
            unfinished.mkdir(parents=True, exist_ok=resumable)
            write(unfinished)
            for written in [*unfinished.iterdir(), unfinished] if synced else ():
                sync(written)
            entry.parent.mkdir(exist_ok=True)
            return unfinished.rename(entry)
        finally:
            if not resumable:
                shutil.rmtree(unfinished, ignore_errors=True)
