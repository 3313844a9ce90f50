"""Writing files so that a crash or a power cut leaves either the old state or the new one."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from regrow.base.errors import RunError

PARTIAL = ".partial-"


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        hint = "see that its disk has room and is writable, then run the same command again"
        raise RunError(f"could not write {path}: {reason}; {hint}") from error


@contextmanager
def atomically(path: Path, allow: Callable[[], object] = bool) -> Iterator[Path]:
    """Gives a name to write a file or folder under. It becomes `path` once it is on disk, unless `allow` raises."""
    partial = _partial_name(path)
    with explaining_failure(path):
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            sync(path.parent.parent)
        try:
            yield partial
            for written in [*partial.rglob("*"), partial]:
                sync(written)
            allow()
            partial.replace(path)
        finally:
            _delete(partial)
        sync(path.parent)


def write_text(path: Path, text: str) -> None:
    """A file with this content is not written again, so a resume on a full disk gets as far as freeing space."""
    with suppress(OSError):
        if path.read_bytes() == text.encode():
            return
    with atomically(path) as partial:
        partial.write_bytes(text.encode())


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot do it for a folder
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a folder without ever leaving half of it under its own name."""
    _delete(path.rename(_partial_name(path)))


def remove_partials(folder: Path) -> None:
    """Clear up after a process that was killed while it wrote or removed something here."""
    for partial in folder.glob(f"{PARTIAL}*"):
        _delete(partial)


def _partial_name(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{os.urandom(4).hex()}")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
