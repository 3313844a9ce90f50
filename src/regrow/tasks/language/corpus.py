"""A corpus as one long row of tokens on disk, tokenised once and read through a memory map."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from regrow.base.errors import InputError
from regrow.data.cache import cache_folder, cache_key, cached
from regrow.data.corpus.arrays import Arrays, Integers, write_arrays
from regrow.data.corpus.source import Source
from regrow.data.formats.documents import Piece
from regrow.tasks.language.tokenizer import ByteTokenizer, SubwordTokenizer, Tokenizer, train_bpe

_CHARACTERS_AT_A_TIME = 2**19
_PIECES_AT_A_TIME = 2**12
_GENERATED_AT_A_TIME = 2**22
_MOST_BYTES = 2**16 - 1


class Corpus:
    """Tokens, with the tokenizer's boundary before each document, so that every real token has one before it."""

    def __init__(self, folder: Path) -> None:
        self._arrays = Arrays(folder)
        self.digest = self._arrays.digest

    def __len__(self) -> int:
        return len(self._arrays["tokens"])

    def read(self, positions: Integers) -> tuple[Integers, Integers]:
        """The tokens at `positions`, and how many bytes of text each stands for."""
        tokens = self._arrays["tokens"][positions].astype(np.int64)
        sizes = self._arrays["bytes"][positions] if "bytes" in self._arrays else tokens != ByteTokenizer.boundary
        self._arrays.let_go()
        return tokens, sizes.astype(np.int64)


def text_corpus(source: Source, tokenizer: Tokenizer) -> Corpus:
    def write(folder: Path) -> None:
        if not _write(folder, _encode(source.pieces("Tokenising"), tokenizer), tokenizer):
            raise InputError(f"{source.label} holds no text")

    return Corpus(source.cached(f"tokens-{cache_key(tokenizer.files)}", write))


def generated_corpus(tokens: int, tokenizer: Tokenizer) -> Corpus:
    def draw() -> Iterator[tuple[Integers, Integers]]:
        generator = np.random.RandomState(0)  # unlike NumPy's newer generators, it draws the same in every release
        for start in range(0, tokens + 1, _GENERATED_AT_A_TIME):
            drawn = generator.randint(tokenizer.size, size=min(_GENERATED_AT_A_TIME, tokens + 1 - start))
            yield drawn, np.ones_like(drawn)

    write = partial(_write, runs=draw(), tokenizer=tokenizer)
    return Corpus(cached(cache_folder("text", "generated"), "1", f"{tokens}-of-{tokenizer.size}", write))


def trained_bpe(source: Source, vocab_size: int) -> SubwordTokenizer:
    def write(folder: Path) -> None:
        texts = (piece.text for piece in source.pieces("Training the BPE"))
        (folder / "tokenizer.json").write_bytes(train_bpe(texts, vocab_size))

    file = source.cached(f"bpe-{vocab_size}", write) / "tokenizer.json"
    return SubwordTokenizer(file.read_bytes(), str(file))


def _encode(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Integers, Integers]]:
    """Long runs of tokens and their sizes in bytes."""
    boundary = np.array([tokenizer.boundary]), np.array([0])
    dropped = 0  # the bytes of pieces that gave no token, which count towards the next one
    for batch in _batches(pieces):
        parts: list[tuple[Integers, Integers]] = []
        for piece, (tokens, sizes) in zip(batch, tokenizer.encode([piece.text for piece in batch]), strict=True):
            if piece.opens_document:
                parts.append(boundary)
            if len(tokens):
                sizes[0], dropped = min(int(sizes[0]) + dropped, _MOST_BYTES), 0
                parts.append((tokens, sizes))
            else:
                dropped += len(piece.text.encode())
        if parts:
            yield np.concatenate([tokens for tokens, _ in parts]), np.concatenate([sizes for _, sizes in parts])


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _CHARACTERS_AT_A_TIME or len(batch) == _PIECES_AT_A_TIME:
            yield batch
            batch, characters = [], 0
    yield batch


def _write(folder: Path, runs: Iterable[tuple[Integers, Integers]], tokenizer: Tokenizer) -> bool:
    """Write the arrays that `Corpus` reads, and say whether there is any token to predict."""
    dtypes: dict[str, Any] = {"tokens": np.min_scalar_type(tokenizer.size - 1)}
    if isinstance(tokenizer, SubwordTokenizer):
        dtypes["bytes"] = np.uint16
    write_arrays(folder, dtypes, (dict(zip(dtypes, run, strict=False)) for run in runs))
    return len(Corpus(folder)) > 1
