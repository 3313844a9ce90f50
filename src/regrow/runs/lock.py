"""One live run in a folder at a time.

It is a `flock`, which the kernel drops when its process dies. `lockf` would let one process take it twice, and lose it
whenever that process closed the file, even after merely copying the folder. But a fork shares a `flock`, and would keep
it for a dead run, so forks close it.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regrow.base.errors import InputError

LOCK = ".lock"
_SECONDS_TO_DIE = 2  # a killed process keeps its lock until the system has taken back all its memory

log = logging.getLogger("regrow")

_held: set[int] = set()


@contextmanager
def locking(folder: Path) -> Iterator[None]:
    """The lock's file stays afterwards. If it went, two runs could each hold a file of that name."""
    descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        _take(descriptor, folder)
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a new fork may not have closed its copy yet
            os.close(descriptor)


def _take(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while True:
        is_last_try = time.monotonic() >= deadline  # a process that was held up has not waited for the lock
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if is_last_try:
                break
            time.sleep(0.05)
            continue
        except OSError as error:
            log.warning(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it")
        return
    raise InputError(f"{folder} is in use by a run that is still going; stop it, or give another --out")


def _close_in_fork() -> None:
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_fork)
