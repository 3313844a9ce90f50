"""One live run in a folder at a time.

It is a `flock`, which the kernel drops when its process dies. `lockf` would let one process take it twice, and lose it
whenever that process closed the file, even after merely copying the folder. But a fork shares a `flock`, and would keep
it for a dead run, so forks close it.

A lock alone is not enough: the folder may be deleted and made anew under a live run, and some file systems have no
locks, or locks that other hosts do not see. So a run also signs the lock's file, and reads it back before each write.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regrow.base.errors import InputError, RunError

LOCK = ".lock"
_SECONDS_TO_DIE = 2  # a killed process keeps its lock until the system has taken back all its memory
_SIGNATURE_BYTES = 32

_held: set[int] = set()


class Lock:
    """A folder's lock, once it is taken."""

    def __init__(self, folder: Path, descriptor: int) -> None:
        self._folder, self._path, self._descriptor = folder, str(folder / LOCK), descriptor
        self._signature = os.pread(descriptor, _SIGNATURE_BYTES, 0)
        self.signed = False

    def require_still_ours(self) -> None:
        """Raises if the folder has gone, or another run has written to it. Otherwise it is this run's from now on."""
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                same_file = self.signed or os.path.sameopenfile(descriptor, self._descriptor)
                ours = same_file and os.read(descriptor, _SIGNATURE_BYTES) == self._signature
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError):
            ours = False
        if not ours:
            raise RunError(
                f"{self._folder} is no longer this run's folder: it was moved or deleted, or another run has taken it. "
                "This run stops without writing there; if it was moved, give its new place as --out to resume"
            )
        if not self.signed:
            signature = os.urandom(_SIGNATURE_BYTES // 2).hex().encode()
            with suppress(OSError):  # a resume must get as far as clearing a full disk, and signs at its next write
                os.pwrite(self._descriptor, signature, 0)
                self._signature, self.signed = signature, True
                os.fsync(self._descriptor)


@contextmanager
def locking(folder: Path) -> Iterator[Lock]:
    """The lock's file stays afterwards. If it went, two runs could each hold a file of that name."""
    descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        _take(descriptor, folder)
        yield Lock(folder, descriptor)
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
        except OSError:  # this file system has no locks, so the signature decides alone
            pass
        return
    raise InputError(f"{folder} is in use by a run that is still going; stop it, or give another --out")


def _close_in_fork() -> None:
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_fork)
