"""A corpus as one long row of tokens on disk, cut into the sequences that the model trains on and is scored on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.seeding import derive_seed
from regrow.base.task import BatchedData
from regrow.data.cache import cache_folder, cache_key, cached
from regrow.data.corpus.arrays import Arrays, Integers, write_arrays
from regrow.data.corpus.source import Batch, Converted, Source
from regrow.data.corpus.threads import on_all_cores
from regrow.model.objective import IGNORED
from regrow.tasks.language.tokenizer import ByteTokenizer, Encoded, SubwordTokenizer, Tokenizer, train_bpe

_GENERATED_AT_A_TIME = 2**22
_MOST_BYTES = 2**16 - 1


class Targets(NamedTuple):
    tokens: Tensor
    """The next token at each position, or `IGNORED`."""
    bytes: Tensor
    """For each sequence, the bytes of text that its counted tokens stand for."""


@dataclass(frozen=True)
class Sequences(BatchedData):
    """Sequences that predict the corpus's tokens at the positions in `span`, each at most once an epoch.

    For scoring (`seed` None) they cover the span exactly: the first has no lead-in, and the last is padded. For
    training all are full, and the tokens left over let each epoch cut the text at other places.
    """

    corpus: Arrays
    span: range
    context: int
    lead_in: int
    seed: int | str | None = None

    @property
    def _stride(self) -> int:
        return self.context - self.lead_in

    def __len__(self) -> int:
        beyond_first = max(len(self.span) - self.context, 0)
        if self.seed is None:
            return 1 + -(-beyond_first // self._stride)
        return max(beyond_first // self._stride, 1)

    def fetch(self, indices: Tensor, epoch: int) -> tuple[Tensor, Targets]:
        starts = self.span.start + indices.numpy().astype(np.int64) * self._stride
        if self.seed is not None:
            spare = len(self.span) - self.context - (len(self) - 1) * self._stride
            starts += derive_seed(self.seed, "sequences", epoch) % (spare + 1)
        positions = starts[:, None] + np.arange(-1, self.context)
        within = positions.clip(max=self.span.stop - 1)
        tokens = self.corpus["tokens"][within].astype(np.int64)
        sizes = self.corpus["bytes"][within] if "bytes" in self.corpus else tokens != ByteTokenizer.boundary
        self.corpus.release_pages()

        counted = positions[:, 1:] < self.span.stop
        led_in = slice(None) if self.seed is not None else starts > self.span.start
        counted[led_in, : self.lead_in] = False
        targets = np.where(counted, tokens[:, 1:], IGNORED), (sizes[:, 1:] * counted).sum(1, dtype=np.int64)
        return torch.from_numpy(tokens[:, :-1].copy()), Targets(*map(torch.from_numpy, targets))

    def fingerprint(self) -> str:
        return f"{self.corpus.digest}:{self.span.start}:{self.span.stop}"


def text_corpus(source: Source, tokenizer: Tokenizer) -> Arrays:
    """The tokenizer's boundary comes before each document, so that every real token has one before it."""
    name = f"tokens-{cache_key(tokenizer.files)}"
    corpus = source.converted(name, "Tokenising", _dtypes(tokenizer), partial(_encode, tokenizer))
    if len(corpus["tokens"]) < 2:
        raise InputError(f"{source.label} holds no text")
    return corpus


def generated_corpus(tokens: int, tokenizer: Tokenizer) -> Arrays:
    def draw() -> Iterator[dict[str, Integers]]:
        generator = np.random.RandomState(0)  # unlike NumPy's newer generators, it draws the same in every release
        for start in range(0, tokens + 1, _GENERATED_AT_A_TIME):
            drawn = generator.randint(tokenizer.size, size=min(_GENERATED_AT_A_TIME, tokens + 1 - start))
            yield {"tokens": drawn, "bytes": np.ones_like(drawn)}

    write = partial(write_arrays, dtypes=_dtypes(tokenizer), parts=draw())
    return Arrays(cached(cache_folder("text", "generated"), "1", f"{tokens}-of-{tokenizer.size}", write))


def trained_bpe(source: Source, vocab_size: int) -> SubwordTokenizer:
    texts = (piece.text for piece in source.pieces("Training the BPE"))
    file = source.file(f"bpe-{vocab_size}", "tokenizer.json", lambda: train_bpe(texts, vocab_size).decode())
    return SubwordTokenizer(file.read_bytes(), str(file))


def _encode(tokenizer: Tokenizer, batches: Iterator[Batch], dropped: int | None) -> Iterator[Converted]:
    """Each batch's tokens and their sizes in bytes. A piece is tokenised alone, so batches and threads change nothing.

    `dropped` counts the bytes of pieces that gave no token, which go to the next token. It is None before any text.
    """

    def tokenised(batch: Batch) -> tuple[Batch, Encoded]:
        return batch, tokenizer.encode([piece.text for piece in batch.pieces])

    between = np.array([tokenizer.boundary, *{tokenizer.start} - {tokenizer.boundary, None}])
    for batch, (tokens, sizes, counts) in on_all_cores(tokenised, batches):
        openings, start = [], 0
        is_first, dropped = dropped is None, dropped or 0
        for piece, count in zip(batch.pieces, counts, strict=True):
            if piece.opens_document:
                openings.append(start)
            if not count:
                dropped += len(piece.text.encode())
            elif dropped:
                sizes[start], dropped = min(int(sizes[start]) + dropped, _MOST_BYTES), 0
            start += count
        skipped = len(between) - 1 if is_first else 0  # no document ends before the first
        places = np.repeat(np.array(openings, np.intp), len(between))[skipped:]
        marks = np.tile(between, len(openings))[skipped:]
        yield Converted(
            batch, {"tokens": np.insert(tokens, places, marks), "bytes": np.insert(sizes, places, 0)}, dropped
        )


def _dtypes(tokenizer: Tokenizer) -> dict[str, Any]:
    """A corpus has `tokens`, and unless each is one byte, how many `bytes` of text each stands for."""
    sizes = {"bytes": np.uint16} if isinstance(tokenizer, SubwordTokenizer) else {}
    return {"tokens": np.min_scalar_type(tokenizer.size - 1), **sizes}
