"""Named arrays in a folder of the cache, written as a stream and read through memory maps."""

import hashlib
import json
import mmap
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from regrow.base.errors import InputError
from regrow.data.cache import cache_key

Integers = NDArray[np.integer[Any]]

_ABOUT = "about.json"
_BOOKMARKS = "bookmarks.jsonl"
_BYTES_AT_A_TIME = 2**22


class DamagedCacheError(InputError):
    """A fault of the cache, which says nothing about the user's files."""


class Arrays:
    """The arrays that an `ArrayWriter` put in a folder. A pickle holds only its name, so workers map the same files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._maps: list[mmap.mmap] = []
        try:
            about = json.loads((folder / _ABOUT).read_bytes())
            self._arrays = {name: self._mapped(folder / name, *form) for name, form in about["arrays"].items()}
        except (OSError, ValueError) as error:
            raise DamagedCacheError(
                f"the cache {folder} is damaged ({error}); delete it, and it is made again"
            ) from None
        self.digest: str = about["digest"]

    def __getitem__(self, name: str) -> Integers:
        return self._arrays[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (self._folder,)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def release_pages(self) -> None:
        """Without this, the pages that were read would make this process's memory grow to the corpus's size."""
        for mapped in self._maps:
            mapped.madvise(mmap.MADV_DONTNEED)

    def _mapped(self, path: Path, dtype: str, count: int) -> Integers:
        if not count:
            return np.empty(0, dtype)
        with path.open("rb") as file:
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return np.frombuffer(self._maps[-1], dtype, count)


class ArrayWriter:
    """Adds to the ends of the arrays that `dtypes` names. They can be read once it has been left without an error.

    A bookmark records the arrays' lengths and digests beside a note of the caller's. The digests show later whether the
    files still hold what was written, so nothing waits for the disk, and a power cut costs only what it destroyed.
    """

    def __init__(self, folder: Path, dtypes: Mapping[str, Any]) -> None:
        self._folder, self._dtypes = folder, {name: np.dtype(dtype) for name, dtype in dtypes.items()}
        self._contents = {name: hashlib.sha256() for name in dtypes}
        self._sizes = dict.fromkeys(dtypes, 0)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._files = {name: stack.enter_context((self._folder / name).open("a+b")) for name in self._dtypes}
            self._open = stack.pop_all()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._open.close()
        if not error:
            arrays = {name: (dtype.str, self._sizes[name] // dtype.itemsize) for name, dtype in self._dtypes.items()}
            (self._folder / _ABOUT).write_text(json.dumps({"arrays": arrays, "digest": _digest(self._contents)}))
        elif not (self._folder / _BOOKMARKS).exists():  # nothing here can be used again
            for name in self._dtypes:
                (self._folder / name).unlink()

    def add(self, part: Mapping[str, ArrayLike]) -> None:
        for name in self._dtypes.keys() & part.keys():
            array = np.ascontiguousarray(part[name], self._dtypes[name])
            self._files[name].write(array.data)
            self._contents[name].update(array.data)
            self._sizes[name] += array.nbytes

    def bookmark(self, note: Any) -> None:
        """`note` is anything that JSON can hold."""
        for file in self._files.values():
            file.flush()
        with (self._folder / _BOOKMARKS).open("a") as bookmarks:
            bookmarks.write(json.dumps([self._sizes, _digest(self._contents), note]) + "\n")

    def resume(self, still_holds: Callable[[Any], bool]) -> Any:
        """Go back to the last good bookmark that an earlier writer left, and give its note, or else None.

        A bookmark is good if the files are as it recorded, its note `still_holds`, and those before it are good.
        """
        last = None
        with suppress(FileNotFoundError), (self._folder / _BOOKMARKS).open("r+b") as bookmarks:
            good = 0
            for line in bookmarks:
                try:
                    sizes, digest, note = json.loads(line)
                except ValueError:  # the writer was stopped in the middle of it
                    break
                if not (line.endswith(b"\n") and still_holds(note)):
                    break
                contents = {name: self._content_up_to(name, size) for name, size in sizes.items()}
                if _digest(contents) != digest:
                    break
                self._sizes, self._contents, last, good = sizes, contents, note, good + len(line)
            bookmarks.truncate(good)
        for name, file in self._files.items():
            file.truncate(self._sizes[name])
            file.seek(self._sizes[name])
        return last

    def _content_up_to(self, name: str, size: int) -> Any:
        content, file = self._contents[name].copy(), self._files[name]
        file.seek(self._sizes[name])
        for start in range(self._sizes[name], size, _BYTES_AT_A_TIME):
            content.update(file.read(min(_BYTES_AT_A_TIME, size - start)))
        return content


def write_arrays(folder: Path, dtypes: Mapping[str, Any], parts: Iterable[Mapping[str, ArrayLike]]) -> None:
    """`dtypes` says which arrays are stored. Each part adds to the ends of those that it names."""
    with ArrayWriter(folder, dtypes) as writer:
        for part in parts:
            writer.add(part)


def _digest(contents: Mapping[str, Any]) -> str:
    return cache_key([content.hexdigest() for content in contents.values()])
