"""Opening a data file, compressed or not, so that a fault is reported with its name."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from regrow.base.errors import InputError
from regrow.data.paths import ZSTD_SUFFIXES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Binary = io.BufferedReader | gzip.GzipFile | zstd.ZstdFile
Tracker = Callable[[int], object]
"""Hears how many more of a file's bytes on disk have been read."""

_LARGEST_WHOLE = 2**30
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # large dumps use `zstd --long=31`


class _TrackedFile(io.FileIO):
    def __init__(self, path: Path, track: Tracker | None) -> None:
        super().__init__(path)
        self._track = track

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        if self._track:
            self._track(size)
        return size


@contextmanager
def opened(path: Path, track: Tracker | None = None) -> Iterator[Binary]:
    """A file's content, decompressed if it is gzipped or has zstd's suffix."""
    is_zstd = path.name.lower().endswith(ZSTD_SUFFIXES)
    try:
        with io.BufferedReader(cast(Any, _TrackedFile(path, track))) as raw:
            if is_zstd:
                yield zstd.ZstdFile(raw, options=_ZSTD_OPTIONS)
            else:
                yield gzip.GzipFile(fileobj=raw) if raw.peek(3).startswith(b"\x1f\x8b\x08") else raw
    except (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError) as error:
        kind = "zstd" if is_zstd else "gzip"
        raise InputError(f"{path} is a damaged {kind} file ({error}); copy or download it again") from None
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
