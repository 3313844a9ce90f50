"""Opening a data file, gzipped or not, so that a fault is reported with its name."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError

Binary = io.BufferedReader | gzip.GzipFile
Tracker = Callable[[Any], Any]
"""Wraps a file so that reading it moves a progress bar."""

_LARGEST_WHOLE = 2**30


@contextmanager
def opened(path: Path, track: Tracker | None = None) -> Iterator[Binary]:
    """A file's content, unzipped if need be."""
    try:
        with path.open("rb", buffering=0) as file, io.BufferedReader(track(file) if track else file) as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(3).startswith(b"\x1f\x8b\x08") else raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy or download it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def opened_whole(path: Path) -> Iterator[Binary]:
    """For files that must be held in memory. One that is too large is measured, and refused, without being held."""
    with opened(path) as content:
        if path.is_file():  # a pipe can be read only once
            content.seek(_LARGEST_WHOLE)
            if content.read(1):
                raise InputError(f"{path} holds over {_LARGEST_WHOLE:,} bytes, too many to read at once; split it")
            content.seek(0)
        yield content
