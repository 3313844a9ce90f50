"""New texts made from the training texts, for a teacher to label (`distill.augment`).

A student copies its teacher only on the inputs that it is shown, and a few thousand texts show little of what the
teacher knows from pretraining. The new texts need not be grammatical or keep their meaning, as no label is used.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regrow.base.seeding import derive_seed

Tokens = NDArray[np.int32]
"""`[1, length]` token ids, or `[2, length]` with the segment of each."""

_CROPPED = 0.75
_REPLACED = 0.15


def novelty(rows: Sequence[Tokens]) -> float:
    """The chance that another text has a token which none of these has, by leaving out each in turn (Good-Turing)."""
    texts = [np.unique(ids) for ids in {row[0].tobytes(): row[0] for row in rows}.values()]  # a copy is not another
    counts = np.bincount(np.concatenate(texts))
    return sum((counts[text] == 1).any() for text in texts) / len(texts)


class Augmenter:
    """Works on tokens, so it suits any language. Special tokens stay, and no result is longer than its source."""

    def __init__(self, tokenizer: Any, share: float, seed: int) -> None:
        self._tokenizer, self._share, self._seed = tokenizer, share, seed

    def sample(self, rows: Sequence[Tokens], index: int, epoch: int) -> Tokens:
        """`rows[index]`, or what takes its place in this epoch."""
        random = np.random.default_rng(derive_seed(self._seed, "augment", epoch, index))
        if random.random() >= self._share:
            return rows[index]
        row, other = rows[index], rows[int(random.integers(len(rows)))][0]
        row, spare = row.copy(), other[self._is_text(other)]
        kept = np.ones(row.shape[1], np.bool_)
        edges = np.flatnonzero(np.diff(self._is_text(row[0]), prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):  # each text of a pair
            text = self._new_text(row[0, start:stop], spare, random)
            row[0, start : start + len(text)], kept[start + len(text) : stop] = text, False
        return row[:, kept]

    def _new_text(self, text: Tokens, other: Tokens, random: np.random.Generator) -> Tokens:
        span = _span(text, random.integers(1, len(text) + 1), random)
        if random.random() >= _CROPPED:
            span = np.concatenate([span, _span(other, min(len(text) - len(span), len(other)), random)])
        # Vocabularies list the common words first, and the square favours those.
        words = self._words[(random.random(len(span)) ** 2 * len(self._words)).astype(int)]
        return np.where(random.random(len(span)) < _REPLACED, words, span)

    def _is_text(self, ids: Tokens) -> NDArray[np.bool_]:
        return ~np.isin(ids, self._special)

    @cached_property
    def _special(self) -> list[int]:
        return [at for at in self._tokenizer.all_special_ids if at != self._tokenizer.unk_token_id]

    @cached_property
    def _words(self) -> Tokens:
        """The tokens made of letters. A vocabulary that has none, such as one of numbers, gives all that it has."""
        ids = np.setdiff1d(np.arange(self._tokenizer.vocab_size, dtype=np.int32), self._special)
        are_words = [text.strip().isalpha() for text in self._tokenizer.batch_decode(ids[:, None].tolist())]
        return ids[are_words] if any(are_words) else ids


def _span(text: Tokens, length: Any, random: np.random.Generator) -> Tokens:
    start = random.integers(len(text) - length + 1)
    return text[start : start + length]
