"""Text as tokens in the cache, with the places where its sentences and documents end."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from regrow.data.cache import cache_key
from regrow.data.corpus.arrays import Arrays, write_arrays
from regrow.data.corpus.source import Source
from regrow.data.formats.documents import Piece

_CLOSING = "\"'\u2019\u201d)]"
_WIDE_STOPS = "\u3002\uff01\uff1f"
_SENTENCE = re.compile(rf".*?(?:[.!?][{re.escape(_CLOSING)}]*(?=\s)|[{_WIDE_STOPS}]|\n)")
_LONGEST_SENTENCE = 4096
_SENTENCES_AT_A_TIME = 2048


def tokenised(source: Source, tokenizer: Any, split_documents: bool) -> Arrays:
    """`tokens`, and in `sentences` and `documents` how many tokens lie before the end of each."""
    definition = tokenizer.backend_tokenizer.to_str()

    def write(folder: Path) -> None:
        backend = type(tokenizer.backend_tokenizer).from_str(definition)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # a text that mentions [SEP] has not ended
        found = sentences(source.pieces("Tokenising"), split_documents)
        dtypes = {"tokens": np.min_scalar_type(len(tokenizer) - 1), "sentences": np.int64, "documents": np.int64}
        write_arrays(folder, dtypes, _encode(found, backend))

    return Arrays(source.cached(f"sentences-{cache_key(definition, split_documents)}", write))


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


def _encode(found: Iterator[str], backend: Any) -> Iterator[dict[str, list[int]]]:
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
