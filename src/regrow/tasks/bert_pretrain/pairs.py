"""Cutting documents into passages, and making a pair of texts from each, afresh every time."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import numpy as np

from regrow.data.corpus.arrays import Arrays, Integers
from regrow.data.corpus.source import Source
from regrow.tasks.bert_pretrain.examples import FRAME, Example, Masking

_TRIES_FOR_ANOTHER_DOCUMENT = 10


@dataclass(frozen=True)
class Pairs:
    """A passage is split in two at a sentence's end. Half the time, its second part is that of another passage."""

    text: Arrays
    passages: Arrays
    length: int
    masking: Masking

    @classmethod
    def of(cls, source: Source, text: Arrays, length: int, masking: Masking) -> "Pairs":
        parts = ({"bounds": each} for each in _passages(text, length - FRAME))
        passages = source.arrays(f"passages-{text.digest}-{length}", {"bounds": np.int64}, parts)
        return cls(text, passages, length, masking)

    @property
    def fingerprint(self) -> str:
        return self.text.digest

    def __len__(self) -> int:
        return len(self.passages["bounds"]) // 2

    def at(self, index: int, span: range, draw: Random) -> Example:
        tokens = self.text["tokens"]
        start, split, stop = self._split(index, draw)
        first = tokens[start:split]
        if unrelated := len(span) > 1 and draw.random() < 0.5:
            _, split, stop = self._split(self._another(index, span, draw), draw)
            stop = _whole_sentences(self.text["sentences"], split, stop, self.length - FRAME - len(first))
        return self.masking.example(first, tokens[split:stop], unrelated, draw)

    def _split(self, index: int, draw: Random) -> tuple[int, int, int]:
        """A passage of one sentence is split within it."""
        ends = self.text["sentences"]
        start, stop = self.passages["bounds"][2 * index : 2 * index + 2].tolist()
        inner = ends[ends.searchsorted(start, "right") : ends.searchsorted(stop)].tolist()
        return start, draw.choice(inner or range(start + 1, stop)), stop

    def _another(self, index: int, span: range, draw: Random) -> int:
        """A passage of another document, or of the same if that is nearly all there is."""
        own = self._document(index)
        for _ in range(_TRIES_FOR_ANOTHER_DOCUMENT):
            other = span[(index - span.start + draw.randrange(1, len(span))) % len(span)]
            if self._document(other) != own:
                break
        return other

    def _document(self, index: int) -> int:
        return int(self.text["documents"].searchsorted(self.passages["bounds"][2 * index], "right"))


def _passages(text: Arrays, room: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each. Together they hold every token, but for one that would make a passage alone."""
    start = 0
    for end in map(int, text["documents"]):
        while start < end:
            stop = _whole_sentences(text["sentences"], start, end, room)
            if stop - start > 1:
                yield start, stop
            start = stop


def _whole_sentences(ends: Integers, start: int, stop: int, room: int) -> int:
    """Where to stop so that the tokens from `start` fit the room. Only a sentence that is too long alone is cut."""
    if stop - start <= room:
        return stop
    last = int(ends[ends.searchsorted(start + room, "right") - 1])
    return last if start < last <= start + room else start + room
