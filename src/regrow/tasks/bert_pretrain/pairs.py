"""Cutting text into sentences and passages, and making a pair of texts from each passage, afresh every time."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

import numpy as np

from regrow.base.extras import library
from regrow.data.cache import cache_key
from regrow.data.corpus.arrays import Arrays, Integers
from regrow.data.corpus.source import Source
from regrow.data.formats.documents import Piece
from regrow.tasks.bert_pretrain.examples import FRAME, Example, Masking

_TRIES_FOR_ANOTHER_DOCUMENT = 10
_CLOSING = "\"'\u2019\u201d)]"
_WIDE_STOPS = "\u3002\uff01\uff1f"
_SENTENCE = re.compile(rf".*?(?:[.!?][{re.escape(_CLOSING)}]*(?=\s)|[{_WIDE_STOPS}]|\n)")
_LONGEST_SENTENCE = 4096
_SENTENCES_AT_A_TIME = 2048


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


def tokenised(source: Source, tokenizer: Any, split_documents: bool) -> Arrays:
    """`tokens`, and in `sentences` and `documents` how many tokens lie before the end of each."""
    definition = tokenizer.backend_tokenizer.to_str()
    dtypes = {"tokens": np.min_scalar_type(len(tokenizer) - 1), "sentences": np.int64, "documents": np.int64}
    parts = _encode(sentences(source.pieces("Tokenising"), split_documents), definition)
    return source.arrays(f"sentences-{cache_key(definition, split_documents)}", dtypes, parts)


def sentences(pieces: Iterable[Piece], split_documents: bool) -> Iterator[str]:
    """Each sentence, and an empty text wherever a document ends. A sentence ends with its line at the latest."""
    held, line_is_empty = "", True
    for piece in pieces:
        if piece.opens_document:
            yield from (held, "")
            held, line_is_empty = "", True
        held, start = held + piece.text, 0
        while found := _SENTENCE.match(held, start):
            start, ends_line = found.end(), found[0].endswith("\n")
            if (sentence := found[0].strip()) or (line_is_empty and split_documents and not piece.in_record):
                yield sentence
            line_is_empty = ends_line
        held = held[start:]
        if len(held) > _LONGEST_SENTENCE:
            yield held
            held, line_is_empty = "", False
    yield from (held, "")


def _encode(found: Iterator[str], definition: str) -> Iterator[dict[str, list[int]]]:
    backend = library("tokenizers").Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # a text that mentions [SEP] has not ended
    before = document_start = 0
    while batch := list(islice(found, _SENTENCES_AT_A_TIME)):
        part: dict[str, list[int]] = {"tokens": [], "sentences": [], "documents": []}
        for sentence, encoding in zip(batch, backend.encode_batch_fast(batch, add_special_tokens=False), strict=True):
            if tokens := encoding.ids:
                before += len(tokens)
                part["tokens"] += tokens
                part["sentences"].append(before)
            elif not sentence and before > document_start:
                part["documents"].append(document_start := before)
        yield part
