"""BERT with both pretraining heads. The last block runs each on only the positions that it is scored at."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from regrow.model.hub.bert_blocks import Encoded
from regrow.model.logits import Logits, logits_of

KIND = "AutoModelForPreTraining"


class Predictions(NamedTuple):
    tokens: Logits
    """Over the vocabulary, for each masked position."""
    unrelated: Tensor
    """Two logits for each sequence."""


class Heads(nn.Module):
    """Holds the modules of a `BertForPreTraining`, so it trains that model's own parameters."""

    def __init__(self, model: Any, chunks: int | None) -> None:
        super().__init__()
        self.pooler, self.cls, self.chunks = model.bert.pooler, model.cls, chunks

    def forward(self, value: Encoded) -> Predictions:
        hidden, decoder = value.hidden.flatten(0, 1), self.cls.predictions.decoder
        features = self.cls.predictions.transform(hidden.index_select(0, value.rest["masked"]))
        pooled = self.pooler(hidden.index_select(0, value.rest["starts"])[:, None])
        tokens = logits_of(features, decoder, self.chunks)
        return Predictions(tokens, self.cls.seq_relationship(pooled))
