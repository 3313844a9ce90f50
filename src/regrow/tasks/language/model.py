"""The transformer, as a chain of coarse blocks: the embedding, each layer, and the head."""

import json
from collections import OrderedDict
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regrow.base.deferred import defer_weights, is_deferring
from regrow.base.seeding import generator_at
from regrow.model.dense import product_dtype
from regrow.model.hub.causal import CAUSAL
from regrow.model.hub.origin import CONFIG
from regrow.model.hub.weights import load_weights
from regrow.model.initial import initializer_of
from regrow.model.kernels.native import can_fuse
from regrow.model.kernels.pre_norm import PreNorm
from regrow.model.logits import LazyLogits
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.encoder import longest_input, trained_encoder
from regrow.tasks.language.attention import Attention, KeyValueCache
from regrow.tasks.language.config import LanguageConfig, TransformerSection
from regrow.tasks.language.tokenizer import Tokenizer, stored_tokenizer
from regrow.tasks.spec import Files

SIZES = ("width", "depth", "heads", "ffn", "bias", "embedding")
SIZES_FILE = "sizes.json"
_EMBEDDING_STD = 0.02


class Embedding(nn.Module):
    def __init__(self, section: TransformerSection, vocab_size: int) -> None:
        super().__init__()
        features = section.embedding or section.width
        # Left to itself it would draw its table, which on the meta device imports the compiler.
        self.tokens = nn.Embedding.from_pretrained(torch.empty(vocab_size, features), freeze=False)
        self.project = _projection(features, section.width)
        self.dropout = nn.Dropout(section.dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        embedded = self.tokens(tokens)
        return self.dropout(self.project(embedded).to(embedded.dtype))  # under autocast the residuals add up in fp32


class Layer(nn.Module):
    """Its linear maps keep PyTorch's initialisation, whose output variance a fresh sparse layer matches."""

    def __init__(self, section: TransformerSection) -> None:
        super().__init__()
        width, ffn, bias = section.width, section.ffn or 4 * section.width, section.bias
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention = Attention(width, section.heads, section.context, bias=bias)
        self.ffn_norm = nn.LayerNorm(width, bias=bias)
        self.ffn_in = nn.Linear(width, ffn, bias=bias)
        self.ffn_out = nn.Linear(ffn, width, bias=bias)
        self.dropout = nn.Dropout(section.dropout)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cache))
        return x + self.dropout(self.ffn_out(F.gelu(self.ffn_in(self.ffn_norm(x)))))


class NativeLayer(nn.Module):
    """The block that the engine runs in place of a layer: the same to rounding, and quicker on a CPU."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        layer, attention = self.layer, self.layer.attention
        if not can_fuse(layer, x):
            return layer(x)
        first = layer.attention_norm, attention.qkv, attention.out, layer.dropout
        fused = PreNorm(*first, layer.ffn_norm, layer.ffn_in, layer.ffn_out, layer.dropout, attention.heads, "gelu")
        return fused(x, turns=attention.turns(0, x))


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


def transformer(section: TransformerSection, vocab_size: int) -> nn.Sequential:
    """A model from `[batch, tokens]` to logits `[batch, tokens, vocab_size]`."""
    model = _on_meta(section, vocab_size)
    defer_weights(model, initializer_of(model, embedding_std=_EMBEDDING_STD))
    return model


def _on_meta(section: TransformerSection, vocab_size: int) -> nn.Sequential:
    with torch.device("meta"):
        embedding = Embedding(section, vocab_size)
        layers = {f"layer{index}": Layer(section) for index in range(section.depth)}
        return nn.Sequential(OrderedDict(embedding=embedding, **layers, head=Head(section, embedding.tokens.weight)))


def chain_of(model: nn.Sequential, chunks: int | None) -> dict[str, nn.Module]:
    blocks = {name: NativeLayer(part) if isinstance(part, Layer) else part for name, part in model.named_children()}
    return dict(blocks, head=LazyHead(cast(Head, model.head), chunks))


def sized(section: TransformerSection, files: Files) -> TransformerSection:
    """A run that started from another has that one's sizes, which its checkpoints store."""
    stored = json.loads(files.get(SIZES_FILE, "{}"))
    return section.model_copy(update={key: stored[key] for key in SIZES if key in stored})


def tokenizer_of(files: Files, vocab_size: int | None) -> Tokenizer:
    """A checkpoint's tokenizer. That of generated data has only a size, which may also be the earlier run's."""
    return stored_tokenizer(files, json.loads(files.get(SIZES_FILE, "{}")).get("vocab_size", vocab_size))


def trained_model(checkpoint: Checkpoint, config: LanguageConfig) -> nn.Module:
    """In eval mode and fp32, with its sparse layers."""
    if CONFIG in checkpoint.files:
        return trained_encoder(CAUSAL, checkpoint, config)
    vocab_size = tokenizer_of(checkpoint.files, config.data.vocab_size).size
    model = (transformer if is_deferring() else _on_meta)(sized(config.model, checkpoint.files), vocab_size)
    load_weights(model, checkpoint, assign=True)
    return model.float().eval()


def example(checkpoint: Checkpoint, model: Any, rows: int) -> Any:
    draw = partial(torch.randint, generator=generator_at("export", rows))
    if CONFIG not in checkpoint.files:
        return draw(model.embedding.tokens.num_embeddings, (rows, 16))
    shape = rows, min(16, longest_input(model))
    return {"input_ids": draw(model.get_input_embeddings().num_embeddings, shape), "use_cache": False}


def _projection(in_features: int, out_features: int) -> nn.Module:
    return nn.Identity() if in_features == out_features else nn.Linear(in_features, out_features, bias=False)
