"""The dense language model in a plain loop, in the quickest of the ways that benchmarks/baseline.py knows."""

import argparse
import time
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from baseline import Contest, Way, hold_contest, loss_and_gradients, ways
from torch import Tensor, nn

from regrow.tasks.language.config import TransformerSection
from regrow.tasks.language.model import chain_of, transformer
from regrow.training.machine import keeping_freed_memory

VOCABULARY = 256
WARM_UP = 2


class PlainLayer(nn.Module):
    """A layer of regrow's transformer in nothing but PyTorch's own operations, on that layer's modules."""

    def __init__(self, layer: nn.Module, section: TransformerSection) -> None:
        super().__init__()
        self.attention_norm, self.qkv, self.out = layer.attention_norm, layer.attention.qkv, layer.attention.out
        self.ffn = nn.Sequential(layer.ffn_norm, layer.ffn_in, nn.GELU(), layer.ffn_out)
        self.dropout, self.heads = nn.Dropout(section.dropout), section.heads
        features = section.width // section.heads
        angles = torch.arange(section.context)[:, None] * 10_000 ** -(torch.arange(0, features, 2) / features)
        self.cos, self.sin = angles.cos(), angles.sin()

    def rotated(self, x: Tensor) -> Tensor:
        real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
        turned = real * self.cos - imaginary * self.sin, real * self.sin + imaginary * self.cos
        return torch.stack(turned, -1).flatten(-2).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(self.rotated(queries), self.rotated(keys), values, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.ffn(x))


def loss_on(tokens: Tensor, model: nn.Module) -> Tensor:
    logits, targets = model(tokens[:, :-1]), tokens[:, 1:].contiguous()
    if isinstance(logits, Tensor):
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
    return logits.cross_entropy(targets)


@dataclass(frozen=True)
class DenseLm:
    section: TransformerSection
    batch: int

    def contest(self, args: argparse.Namespace) -> Contest:
        """Of one batch through one layer. The layers are alike, and the optimiser is the same for all."""
        model = transformer(self.section.model_copy(update={"depth": 1}), VOCABULARY)
        work = partial(loss_and_gradients, partial(loss_on, self._tokens()))
        with keeping_freed_memory():
            return hold_contest(ways(args, own=True), partial(self._in_way, model), work)

    def step_seconds(self, way: Way, steps: int) -> list[float]:
        model = self._in_way(transformer(self.section, VOCABULARY), way)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.1, fused=True)
        seconds = []
        with keeping_freed_memory():
            for _ in range(WARM_UP + steps):
                tokens, start = self._tokens(), time.perf_counter()
                loss_on(tokens, model).backward()
                optimizer.step()
                optimizer.zero_grad()
                seconds.append(time.perf_counter() - start)
        return seconds[WARM_UP:]

    def _tokens(self) -> Tensor:
        return torch.randint(VOCABULARY, (self.batch, self.section.context + 1))

    def _in_way(self, model: nn.Sequential, way: Way) -> nn.Module:
        if way.own:
            return way.apply(nn.Sequential(OrderedDict(chain_of(model, self.section.vocab_chunks))))
        embedding, *layers, head = model
        plain = nn.Sequential(embedding, *(PlainLayer(layer, self.section) for layer in layers), head)
        return way.apply(plain, repeated=PlainLayer)
