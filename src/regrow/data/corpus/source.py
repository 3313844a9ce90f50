"""The files of one corpus, and their place in the cache."""

import heapq
import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from regrow.base.errors import InputError
from regrow.data.cache import cache_folder, cache_key, cached
from regrow.data.content import file_digests
from regrow.data.corpus.arrays import Arrays, write_arrays
from regrow.data.formats.documents import JSON_SUFFIXES, Piece, after, before, characters_in, read_pieces
from regrow.data.formats.opening import Tracker
from regrow.data.paths import has_suffix

_CACHE_FORMAT = 2  # raise it when the same files would give other tokens
_WORTH_ANNOUNCING = 2**22
_SAMPLE_CHARACTERS = 2**25
_SAMPLE_DISTINCT_BYTES = 2**21

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Source:
    """`place` names the corpus in the cache, and `version` stands for what its files hold."""

    label: str
    files: tuple[Path, ...]
    text_key: str
    show_progress: bool
    place: str
    version: str
    cut: tuple[Callable[[Iterator[Piece], int], Iterator[Piece]], int] | None = None
    """If it is only a part of the files' text: `before` or `after`, and the place."""

    @classmethod
    def of(cls, files: Sequence[Path], label: str, place: str, text_key: str, *, show_progress: bool) -> "Source":
        return cls(label, tuple(files), text_key, show_progress, cache_key(place, text_key), _version(files))

    @property
    def is_held_out_end(self) -> bool:
        return self.cut is not None and self.cut[0] is after

    def pieces(self, purpose: str) -> Iterator[Piece]:
        """One pass over the text."""
        with self.reading(purpose) as track:
            pieces = read_pieces(self.files, self.text_key, track)
            yield from self.cut[0](pieces, self.cut[1]) if self.cut else pieces

    def characters(self) -> int:
        counts = (characters_in(piece.text) for piece in self.pieces("Measuring"))
        return int(self.file("characters", "count", lambda: str(sum(counts))).read_bytes())

    def cut_at(self, place: int) -> tuple["Source", "Source"]:
        """The text before the word that holds this character, and the rest."""
        end = f"the held-out end of {self.label}"
        return replace(self, cut=(before, place)), replace(self, cut=(after, place), label=end)

    @contextmanager
    def reading(self, purpose: str) -> Iterator[Tracker]:
        """If a pass over the files will take long, tell the user its `purpose` and show a progress bar."""
        total = sum(file.stat().st_size for file in self.files)
        if long := total > _WORTH_ANNOUNCING:
            log.info("%s, once: %s (%.0f MB)", purpose, self.label, total / 1e6)
        console = Console(stderr=True)
        columns = (purpose, BarColumn(), DownloadColumn(), TimeRemainingColumn())
        hidden = not (long and self.show_progress and console.is_terminal)
        with Progress(*columns, console=console, transient=True, disable=hidden) as progress:
            yield partial(progress.wrap_file, task_id=progress.add_task(purpose, total=total))

    def _cached(self, name: str, write: Callable[[Path], object]) -> Path:
        """The folder that `write` fills from this version of the text."""

        def write_unchanged(folder: Path) -> None:
            write(folder)
            if _version(self.files) != self.version:
                raise InputError(f"{self.label} changed while it was read; start again when it is written")

        if self.cut:
            name += f"-{self.cut[0].__name__}-{self.cut[1]}"
        return cached(cache_folder("text", self.place), self.version, name, write_unchanged)

    def file(self, name: str, file: str, make: Callable[[], str]) -> Path:
        """A cached text file, which holds what `make` returns."""
        return self._cached(name, lambda folder: (folder / file).write_bytes(make().encode())) / file

    def arrays(self, name: str, dtypes: Mapping[str, Any], parts: Iterable[Mapping[str, ArrayLike]]) -> Arrays:
        """Cached arrays, made from `parts` if they are not there yet. A generator is not run if they are."""
        return Arrays(self._cached(name, lambda folder: write_arrays(folder, dtypes, parts)))


def _version(files: Sequence[Path]) -> str:
    """A key for the files' content. Of their names only the suffix counts, since it decides how a file is read."""
    return cache_key(_CACHE_FORMAT, list(file_digests(files)), [has_suffix(file, JSON_SUFFIXES) for file in files])


def even_sample(texts: Iterable[str]) -> list[str]:
    """An even sample of `texts` that the trainer can hold: its memory is a large multiple of the distinct words."""
    draw = random.Random(0).random
    reservoir: list[tuple[float, str]] = []
    characters = 0
    for text in texts:
        heapq.heappush(reservoir, (draw(), text))
        characters += len(text) + 100  # a short text costs more to hold than its characters
        while characters > _SAMPLE_CHARACTERS:
            characters -= len(heapq.heappop(reservoir)[1]) + 100

    sample: list[str] = []
    words: set[str] = set()
    distinct_bytes = 0
    for _, text in sorted(reservoir):
        sample.append(text)
        new = set(text.split()) - words
        words |= new
        distinct_bytes += len("".join(new).encode())
        if distinct_bytes > _SAMPLE_DISTINCT_BYTES:
            break
    return sample
