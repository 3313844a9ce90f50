"""Opening a data file, gzipped or not, so that a fault is reported with its name."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from regrow.base.errors import InputError

Binary = io.BufferedReader | gzip.GzipFile

_LARGEST_WHOLE = 2**30


@contextmanager
def opened(path: Path, advance: Callable[[int], object] = int) -> Iterator[tuple[Binary, Callable[[], None]]]:
    """A file's content, unzipped if need be, and a function that tells `advance` how much more of it has been read."""
    told = 0

    def report() -> None:
        nonlocal told
        if (position := raw.tell()) > told:
            advance(position - told)
            told = position

    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(3).startswith(b"\x1f\x8b\x08") else raw, report
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy or download it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def opened_whole(path: Path) -> Iterator[Binary]:
    """For files that must be held in memory. One that is too large is measured, and refused, without being held."""
    with opened(path) as (content, _):
        if path.is_file():  # a pipe can be read only once
            content.seek(_LARGEST_WHOLE)
            if content.read(1):
                raise InputError(f"{path} holds over {_LARGEST_WHOLE:,} bytes, too many to read at once; split it")
            content.seek(0)
        yield content
