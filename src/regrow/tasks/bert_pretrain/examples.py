"""One sequence to learn from, and how a pair of texts is masked into one."""

from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np

from regrow.base.errors import InputError
from regrow.data.corpus.arrays import Integers
from regrow.model.hub.bert import SPECIAL_TOKENS

FRAME = 3
"""The tokens around a pair of texts: `[CLS] first [SEP] second [SEP]`."""


class Example(NamedTuple):
    tokens: Integers
    """As the model sees them: masked, and without padding."""
    second: int
    """Where the second segment starts."""
    positions: Integers
    """Those that are to be predicted."""
    labels: Integers
    """The true token at each of `positions`."""
    unrelated: int
    """BERT's next-sentence label: 0 if the second text follows the first, and 1 if it comes from elsewhere."""


@dataclass(frozen=True)
class Masking:
    """Chooses `share` of the tokens, at least one and at most `cap`. Of those 80% are hidden and 10% replaced."""

    share: float
    cap: int | None
    cls: int
    sep: int
    mask: int
    ordinary: Integers
    """The tokens that are not special."""

    @classmethod
    def of(cls, share: float, cap: int | None, tokenizer: Any, vocab_size: int) -> "Masking":
        """Without a tokenizer, the special tokens are the first of the vocabulary."""
        if tokenizer is None:
            roles = [SPECIAL_TOKENS.index(token) for token in ("[CLS]", "[SEP]", "[MASK]")]
            ordinary = np.arange(len(SPECIAL_TOKENS), vocab_size)
        else:
            roles = [tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id]
            ordinary = np.delete(np.arange(len(tokenizer)), tokenizer.all_special_ids)
        if None in roles:
            raise InputError("the tokenizer lacks a class, separator or mask token; set data.tokenizer to a BERT's")
        if not len(ordinary):
            raise InputError("the vocabulary has room for its special tokens only; raise model.vocab_size")
        return cls(share, cap, roles[0], roles[1], roles[2], ordinary)

    def example(self, first: Integers, second: Integers, unrelated: bool, draw: Random) -> Example:
        tokens = np.concatenate([[self.cls], first, [self.sep], second, [self.sep]], dtype=np.int64)
        texts = len(tokens) - FRAME
        count = min(max(round(self.share * len(tokens)), 1), self.cap or texts, texts)
        chosen = np.sort(draw.sample(range(texts), count))
        positions = chosen + 1 + (chosen >= len(first))
        labels = tokens[positions]
        for position in positions:
            if (chance := draw.random()) < 0.8:
                tokens[position] = self.mask
            elif chance < 0.9:
                tokens[position] = self.ordinary[draw.randrange(len(self.ordinary))]
        return Example(tokens, len(first) + 2, positions, labels, int(unrelated))


@dataclass(frozen=True)
class Generated:
    """Sequences of random tokens, all of the full length."""

    count: int
    length: int
    masking: Masking
    fingerprint = "generated"

    def __len__(self) -> int:
        return self.count

    def at(self, index: int, span: range, draw: Random) -> Example:
        ordinary = self.masking.ordinary
        tokens = ordinary[np.frombuffer(draw.randbytes(4 * (self.length - FRAME)), "<u4") % len(ordinary)]
        split = draw.randrange(1, len(tokens))
        return self.masking.example(tokens[:split], tokens[split:], draw.random() < 0.5, draw)
