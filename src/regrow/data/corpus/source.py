"""The files of one corpus, and their place in the cache."""

import heapq
import logging
import random
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from regrow.base.errors import InputError
from regrow.data.cache import cache_folder, cache_key, cached
from regrow.data.content import file_digests
from regrow.data.corpus.arrays import Arrays, ArrayWriter, Integers, write_arrays
from regrow.data.corpus.progress import showing_bytes
from regrow.data.formats.documents import Piece, after, before, characters_in, holds_records, read_pieces
from regrow.data.formats.opening import Tracker

_CACHE_FORMAT = 2  # raise it when the same files would give other tokens
_WORTH_ANNOUNCING = 2**22
_BATCH_CHARACTERS = 2**17
_BATCH_PIECES = 2**10
_CHARACTERS_BETWEEN_BOOKMARKS = 2**22
_SAMPLE_CHARACTERS = 2**25
_SAMPLE_DISTINCT_BYTES = 2**21

log = logging.getLogger("regrow")


class Position(NamedTuple):
    """How far a pass has come: the file that it is in, and how many of that file's pieces it has read."""

    file: int
    pieces: int


class Batch(NamedTuple):
    """Consecutive pieces of one file, and the position after them."""

    pieces: list[Piece]
    end: Position


class Converted(NamedTuple):
    """What a batch adds to the arrays, and the state, in JSON's types, with which to go on to the next batch."""

    batch: Batch
    arrays: Mapping[str, ArrayLike]
    state: Any = None


Convert = Callable[[Iterator[Batch], Any], Iterable[Converted]]
"""Takes the batches that are left and the state after the last one that is done, which is None at first."""


class Cut(NamedTuple):
    """The text on one `side`, `before` or `after`, of the character at `place` in one file."""

    side: Callable[[Iterator[Piece], int], Iterator[Piece]]
    file: int
    place: int


@dataclass(frozen=True)
class Source:
    """`place` names the corpus in the cache, and `versions[i]` stands for what its files 0 to i hold."""

    label: str
    files: tuple[Path, ...]
    text_key: str
    show_progress: bool
    place: str
    versions: tuple[str, ...]
    cut: Cut | None = None

    @classmethod
    def of(cls, files: Sequence[Path], label: str, place: str, text_key: str, *, show_progress: bool) -> "Source":
        return cls(label, tuple(files), text_key, show_progress, cache_key(place, text_key), _versions(files))

    @property
    def is_held_out_end(self) -> bool:
        return self.cut is not None and self.cut.side is after

    def pieces(self, purpose: str) -> Iterator[Piece]:
        """One pass over the text."""
        return (piece for batch in self._batches(purpose) for piece in batch.pieces)

    def characters(self) -> int:
        return int(self._characters_by_file().sum())

    def cut_at(self, place: int) -> tuple["Source", "Source"]:
        """The text before the word that holds this character, and the rest."""
        counts = self._characters_by_file()
        file = int(np.searchsorted(counts.cumsum(), place, side="right"))
        place -= int(counts[:file].sum())
        end = f"the held-out end of {self.label}"
        return replace(self, cut=Cut(before, file, place)), replace(self, cut=Cut(after, file, place), label=end)

    @contextmanager
    def reading(self, purpose: str, start: Position | None = None) -> Iterator[Tracker]:
        """If a pass over the files will take long, tell the user its `purpose` and show its progress."""
        sizes = {index: self.files[index].stat().st_size for index in self._indices}
        total = sum(sizes.values())
        done = sum(size for index, size in sizes.items() if start and index < start.file)
        if long := total > _WORTH_ANNOUNCING:
            resumed = f", going on where it stopped in {self.files[start.file].name}" if start else ""
            log.info("%s, once: %s (%.0f MB)%s", purpose, self.label, total / 1e6, resumed)
        with showing_bytes(purpose, done, total, enabled=long and self.show_progress) as track:
            yield track

    def file(self, name: str, file: str, make: Callable[[], str]) -> Path:
        """A cached text file, which holds what `make` returns."""
        return self._cached(name, lambda folder: (folder / file).write_bytes(make().encode())) / file

    def arrays(self, name: str, dtypes: Mapping[str, Any], parts: Iterable[Mapping[str, ArrayLike]]) -> Arrays:
        """Cached arrays, made from `parts` if they are not there yet. A generator is not run if they are."""
        return Arrays(self._cached(name, lambda folder: write_arrays(folder, dtypes, parts)))

    def converted(self, name: str, purpose: str, dtypes: Mapping[str, Any], convert: Convert) -> Arrays:
        """Cached arrays that `convert` makes in one pass over the text.

        A pass that was killed or failed goes on from its last bookmark. Bookmarks outlast a change to a later file, so
        mending a damaged shard does not lose the work on the shards before it.
        """

        def write(folder: Path) -> None:
            versions, characters = set(self.versions), 0
            with ArrayWriter(folder, dtypes) as writer:
                note = writer.resume(lambda note: note["version"] in versions)
                with closing(self._batches(purpose, note and Position(*note["end"]))) as batches:
                    for batch, arrays, state in convert(batches, note and note["state"]):
                        writer.add(arrays)
                        characters += sum(len(piece.text) for piece in batch.pieces)
                        if characters >= _CHARACTERS_BETWEEN_BOOKMARKS:
                            version, characters = self.versions[batch.end.file], 0
                            writer.bookmark({"version": version, "end": batch.end, "state": state})

        return Arrays(self._cached(name, write, resumable=True))

    @property
    def _indices(self) -> range:
        """The files that hold some of the text."""
        if not self.cut:
            return range(len(self.files))
        return range(self.cut.file, len(self.files)) if self.is_held_out_end else range(self.cut.file + 1)

    def _batches(self, purpose: str, start: Position | None = None) -> Generator[Batch, None, None]:
        """The text after `start`. Compressed files have no index, so the file that it lies in is read from its top."""
        first = start or Position(self._indices.start, 0)
        with self.reading(purpose, start) as track:
            for file in range(first.file, self._indices.stop):
                pieces = read_pieces([self.files[file]], self.text_key, track)
                if self.cut and file == self.cut.file:
                    pieces = self.cut.side(pieces, self.cut.place)
                done = first.pieces if file == first.file else 0
                for batch in _grouped(islice(pieces, done, None)):
                    done += len(batch)
                    yield Batch(batch, Position(file, done))

    def _characters_by_file(self) -> Integers:
        def count(batches: Iterator[Batch], _: None) -> Iterator[Converted]:
            for batch in batches:
                characters = sum(characters_in(piece.text) for piece in batch.pieces)
                yield Converted(batch, {"file": [batch.end.file], "characters": [characters]})

        by_batch = self.converted("sizes", "Measuring", {"file": np.int64, "characters": np.int64}, count)
        counts = np.zeros(len(self.files), np.int64)
        np.add.at(counts, by_batch["file"], by_batch["characters"])
        return counts

    def _cached(self, name: str, write: Callable[[Path], object], *, resumable: bool = False) -> Path:
        """The folder that `write` fills from this version of the text."""

        def write_unchanged(folder: Path) -> None:
            write(folder)
            if _versions(self.files) != self.versions:
                shutil.rmtree(folder)
                raise InputError(f"{self.label} changed while it was read; start again when it is written")

        if self.cut:
            name += f"-{self.cut.side.__name__}@{self.cut.file}-{self.cut.place}"
        home, waiting = cache_folder("text", self.place), f"Waiting for another process, which prepares {self.label}."
        return cached(home, self.versions[-1], name, write_unchanged, resumable=resumable, waiting=waiting)


def _versions(files: Sequence[Path]) -> tuple[str, ...]:
    """A key for each file's content and all before it. Of a name only the suffix counts, which gives the format."""
    contents = zip(file_digests(files), map(holds_records, files), strict=True)
    return tuple(accumulate(contents, cache_key, initial=cache_key(_CACHE_FORMAT)))[1:]


def _grouped(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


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
