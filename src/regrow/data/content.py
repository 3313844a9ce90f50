"""What a user's files hold, as digests. They are kept in the cache, so that an unchanged file is read only once."""

import hashlib
import logging
import os
import stat
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.data.cache import cache_folder, cache_key, exclusive
from regrow.runs.durable import atomically

# A stamp is a file's size, its two times and its inode. A program can set the first time back, but not the second.
_STAMP = struct.Struct("<QddQ")
_RECORD = struct.Struct(f"16s{_STAMP.size}s32s")  # a digest of the path, the stamp, and a digest of the content
_FINE_TICK, _COARSE_TICK = 0.025, 2.0  # seconds between two readings of a file system's clock
_READ_AT_A_TIME = 4096
_WORTH_TELLING = 1 << 30

log = logging.getLogger("regrow")


def file_digests(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """The SHA-256 of each file's bytes, in hexadecimal. Give a data set's files in one call: they share one table."""
    files = list(map(os.path.abspath, paths))
    if not files:
        return []
    folder = os.path.commonpath(set(map(os.path.dirname, files)))
    table = cache_folder("digests") / cache_key(folder, _RECORD.format)
    keys = [hashlib.blake2b(os.fsencode(file), digest_size=16).digest() for file in files]
    stamps = list(map(_stamp, files))
    with exclusive(table):  # one process reads the files, and the others find its digests
        known = _read_table(table)
        unknown = [index for index, key in enumerate(keys) if key not in known or known[key][0] != stamps[index]]
        if unknown:
            _prepare_to_read(folder, [stamps[index] for index in unknown])
            try:
                for index, digest in zip(unknown, in_threads(lambda at: _read(files[at]), unknown), strict=True):
                    known[keys[index]] = stamps[index], digest
            finally:  # what was read before an interruption is not read again
                with atomically(table) as partial:
                    partial.write_bytes(b"".join(_RECORD.pack(key, *entry) for key, entry in known.items()))
    return [known[key][1].hex() for key in keys]


def _stamp(file: str) -> bytes:
    try:
        status = os.stat(file)  # noqa: PTH116  (a million `Path`s take seconds to make)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{file} is not a plain file; data is read more than once, so save it as one")
    return _STAMP.pack(status.st_size, status.st_mtime, status.st_ctime, status.st_ino)


def _read_table(table: Path) -> dict[bytes, tuple[bytes, bytes]]:
    try:
        return {key: (stamp, digest) for key, stamp, digest in _RECORD.iter_unpack(table.read_bytes())}
    except (OSError, struct.error):
        return {}


def _prepare_to_read(folder: str, stamps: Sequence[bytes]) -> None:
    """Wait one tick of the file system's clock, since two writes within a tick give a file the same stamp."""
    sizes, _, changed, _ = zip(*map(_STAMP.unpack, stamps), strict=True)
    if sum(sizes) > _WORTH_TELLING:
        log.info("Reading %.1f GB under %s, once, to know this data by its content.", sum(sizes) / 1e9, folder)
    time.sleep(_COARSE_TICK if any(moment.is_integer() for moment in changed) else _FINE_TICK)


def in_threads(work: Callable[[Any], Any], items: Sequence[Any], threads: int | None = None) -> Iterator[Any]:
    """`map`, on a few thousand items at a time, since a pool would hold a future for each of a million."""
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), _READ_AT_A_TIME):
            yield from pool.map(work, items[start : start + _READ_AT_A_TIME])


def _read(file: str) -> bytes:
    try:
        with Path(file).open("rb", buffering=0) as content:
            return hashlib.file_digest(content, "sha256").digest()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
