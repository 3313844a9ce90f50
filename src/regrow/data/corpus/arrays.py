"""Named arrays in a folder of the cache, written as a stream and read through memory maps."""

import hashlib
import json
import mmap
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from regrow.base.errors import InputError
from regrow.data.cache import cache_key

Integers = NDArray[np.integer[Any]]

_ABOUT = "about.json"


class Arrays:
    """The arrays that `write_arrays` put in a folder. A pickle holds only its name, so workers map the same files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._maps: list[mmap.mmap] = []
        try:
            about = json.loads((folder / _ABOUT).read_bytes())
            self._arrays = {name: self._mapped(folder / name, *form) for name, form in about["arrays"].items()}
        except (OSError, ValueError) as error:
            raise InputError(f"the cache {folder} is damaged ({error}); delete it, and it is made again") from None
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


def write_arrays(folder: Path, dtypes: Mapping[str, Any], parts: Iterable[Mapping[str, ArrayLike]]) -> None:
    """`dtypes` says which arrays are stored. Each part adds to the ends of those that it names."""
    contents, counts = {name: hashlib.sha256() for name in dtypes}, dict.fromkeys(dtypes, 0)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in dtypes}
        for part in parts:
            for name in dtypes.keys() & part.keys():
                array = np.ascontiguousarray(part[name], dtypes[name])
                files[name].write(array.data)
                contents[name].update(array.data)
                counts[name] += array.size
    about = {
        "arrays": {name: (np.dtype(dtype).str, counts[name]) for name, dtype in dtypes.items()},
        "digest": cache_key([content.hexdigest() for content in contents.values()]),
    }
    (folder / _ABOUT).write_text(json.dumps(about))
