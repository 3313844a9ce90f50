"""Tar and zip files, unpacked into the cache once. Only plain files come out, and only so many bytes."""

import logging
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from regrow.base.errors import InputError
from regrow.data.cache import cache_folder, cache_key, cached
from regrow.data.content import file_digests
from regrow.data.paths import is_clutter

MOST_EXPANSION, ALWAYS_ALLOWED = 200, 64 << 20
_LEAST_FILE = 4096  # what even an empty file takes on a disk
_LONGEST_HEADER = 1 << 20
_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_BY_HAND = "if you trust it, unpack it yourself and give the folder"
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, RuntimeError, ValueError)

Member = tuple[str, Callable[[], IO[bytes] | None] | None]
"""A name and how to open it, which is None for a folder."""

log = logging.getLogger("regrow")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and not is_clutter(path.name) and path.is_file()


def unpacked(archive: Path) -> Path:
    home = cache_folder("images", f"archive-{cache_key(archive.resolve())}")

    def write(folder: Path) -> None:
        log.info("Unpacking %s into %s, once.", archive, home)
        try:
            _unpack(archive, folder)
        except InputError:
            raise
        except (*_DAMAGE, OSError) as error:
            reason = str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(":")
            hint = f"check that it is a whole tar or zip file, and that {home.parent} has room"
            raise InputError(f"cannot unpack {archive}: {reason}; {hint}") from None

    return cached(home, cache_key(*file_digests([archive])), archive.name[:100], write, synced=False)


class _Budget:
    def __init__(self, archive: Path) -> None:
        self._archive = archive
        self._left = max(ALWAYS_ALLOWED, MOST_EXPANSION * archive.stat().st_size)

    def spend(self, size: int) -> None:
        self._left -= max(size, _LEAST_FILE)
        if self._left < 0:
            raise InputError(f"{self._archive} unpacks to more than {MOST_EXPANSION} times its size; {_BY_HAND}")


def _unpack(archive: Path, folder: Path) -> None:
    with archive.open("rb") as file:
        members = _zip_members if file.peek(2).startswith(b"PK") and zipfile.is_zipfile(archive) else _tar_members
    for name, opener in members(archive, _Budget(archive)):
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{archive} holds {name!r:.200}, which would land outside its folder; do not use it")
        if opener and not name.endswith("\\") and not any(map(is_clutter, path.parts)) and (source := opener()):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with source, (folder / path).open("wb") as target:
                shutil.copyfileobj(source, target)


def _zip_members(archive: Path, budget: _Budget) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as opened:
        for entry in opened.infolist():
            budget.spend(entry.file_size)  # zipfile reads no more of an entry than this
        for entry in opened.infolist():
            yield _zip_name(entry), None if entry.is_dir() else partial(opened.open, entry)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without the flag that says so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


class _StrictHeader(tarfile.TarInfo):
    """On its own, tarfile takes a damaged header for the archive's end, and reads a long name of any length."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (not self.isreg() and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError(f"a header of {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _tar_members(archive: Path, budget: _Budget) -> Iterator[Member]:
    with tarfile.open(archive, tarinfo=_StrictHeader) as opened:
        while entry := opened.next():
            opened.members.clear()  # type: ignore[attr-defined]
            budget.spend(entry.size + entry.offset_data - entry.offset)
            if not (entry.isreg() or entry.isdir()):
                raise InputError(f"{archive} holds {entry.name!r:.200}, which is a link or a device; {_BY_HAND}")
            yield entry.name, None if entry.isdir() else partial(opened.extractfile, entry)
        while rest := opened.fileobj.read(1 << 20):  # the checksum is at the very end
            budget.spend(len(rest))
            if b"ustar" in rest:  # tarfile stops at zeros, be they a gap or the end of the first of two joined files
                raise tarfile.ReadError("it has entries after its end")
