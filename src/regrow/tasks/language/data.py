"""Cutting a stretch of a corpus into the sequences that the model trains on and is scored on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.base.seeding import derive_seed
from regrow.base.task import BatchedData
from regrow.model.objective import IGNORED
from regrow.tasks.language.corpus import Corpus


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

    corpus: Corpus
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
        tokens, sizes = self.corpus.read(positions.clip(max=self.span.stop - 1))

        counted = positions[:, 1:] < self.span.stop
        led_in = slice(None) if self.seed is not None else starts > self.span.start
        counted[led_in, : self.lead_in] = False
        targets = np.where(counted, tokens[:, 1:], IGNORED), (sizes[:, 1:] * counted).sum(1)
        return torch.from_numpy(tokens[:, :-1].copy()), Targets(*map(torch.from_numpy, targets))

    def fingerprint(self) -> str:
        return f"{self.corpus.digest}:{self.span.start}:{self.span.stop}"
