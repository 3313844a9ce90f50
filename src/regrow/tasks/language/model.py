"""The transformer, as a chain of coarse blocks: the embedding, each layer, and the head."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regrow.base.seeding import generator_at
from regrow.model.hub.weights import load_weights
from regrow.model.logits import LazyLogits, product_dtype
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.language.attention import Attention, KeyValueCache
from regrow.tasks.language.config import LanguageConfig, TransformerSection
from regrow.tasks.language.tokenizer import stored_tokenizer

_EMBEDDING_STD = 0.02


class Embedding(nn.Module):
    def __init__(self, section: TransformerSection, vocab_size: int) -> None:
        super().__init__()
        features = section.embedding or section.width
        self.tokens = nn.Embedding(vocab_size, features)
        nn.init.normal_(self.tokens.weight, std=_EMBEDDING_STD)
        self.project = _projection(features, section.width)
        self.dropout = nn.Dropout(section.dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        embedded = self.tokens(tokens)
        return self.dropout(self.project(embedded).to(embedded.dtype))  # under autocast the residuals add up in fp32


class Layer(nn.Module):
    """Its linear maps keep PyTorch's initialisation, whose output variance a fresh sparse layer matches."""

    def __init__(self, section: TransformerSection, *, deferred: bool) -> None:
        super().__init__()
        width, ffn, bias = section.width, section.ffn or 4 * section.width, section.bias
        linear_device = torch.device("meta") if deferred else torch.get_default_device()
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        with linear_device:
            self.attention = Attention(width, section.heads, section.context, bias=bias)
        self.ffn_norm = nn.LayerNorm(width, bias=bias)
        self.ffn_in = nn.Linear(width, ffn, bias=bias, device=linear_device)
        self.ffn_out = nn.Linear(ffn, width, bias=bias, device=linear_device)
        self.dropout = nn.Dropout(section.dropout)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cache))
        return x + self.dropout(self.ffn_out(F.gelu(self.ffn_in(self.ffn_norm(x)))))


class Head(nn.Module):
    def __init__(self, section: TransformerSection, embedding: Tensor) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(section.width, bias=section.bias)
        self.project = _projection(section.width, embedding.shape[1])
        self.weight = embedding

    def features(self, x: Tensor) -> Tensor:
        return self.project(self.norm(x))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.features(x), self.weight)


class LazyHead(nn.Module):
    """The block that the engine runs in place of the model's head, on the same parameters."""

    def __init__(self, head: Head, chunks: int | None) -> None:
        super().__init__()
        self.head = head
        self.chunks = chunks

    def forward(self, x: Tensor) -> LazyLogits:
        features = self.head.features(x)
        return LazyLogits(features, self.head.weight, product_dtype(features), self.chunks)


def transformer(section: TransformerSection, vocab_size: int, *, deferred: bool = False) -> nn.Sequential:
    """A model from `[batch, tokens]` to logits `[batch, tokens, vocab_size]`.

    With `deferred`, the layers' linear maps stay on the meta device, so those that become sparse are never dense.
    """
    embedding = Embedding(section, vocab_size)
    layers = {f"layer{index}": Layer(section, deferred=deferred) for index in range(section.depth)}
    return nn.Sequential(OrderedDict(embedding=embedding, **layers, head=Head(section, embedding.tokens.weight)))


def trained_model(checkpoint: Checkpoint, config: LanguageConfig) -> nn.Sequential:
    """In eval mode and fp32, with its sparse layers."""
    vocab_size = stored_tokenizer(checkpoint.files, config.data.vocab_size).size
    with torch.device("meta"):
        model = transformer(config.model, vocab_size)
    load_weights(model, checkpoint, assign=True)
    return model.float().eval()


def example(checkpoint: Checkpoint, model: Any, rows: int) -> Tensor:
    return torch.randint(model.embedding.tokens.num_embeddings, (rows, 16), generator=generator_at("export", rows))


def _projection(in_features: int, out_features: int) -> nn.Module:
    return nn.Identity() if in_features == out_features else nn.Linear(in_features, out_features, bias=False)
