"""A text, a tiny config, and the transformer written out in plain PyTorch, for the language task's tests."""

import math
import random

import torch
import torch.nn.functional as F

from regrow.tasks.language.config import LanguageConfig
from regrow.tasks.language.task import make

WORDS = ["the", "sparse", "café", "grows", "and", "prunes", "its", "naïve", "weights", "雨", "🌱", "again", "1,024"]


def prose(lines=60, seed=0):
    draw = random.Random(seed)
    return "".join(" ".join(draw.choices(WORDS, k=8)) + draw.choice([".\n", ".\n\n"]) for _ in range(lines))


def tiny_recipe(text, **sections):
    """RigL with dropout, a narrow tied embedding, chunks, a lead-in and uneven micro-batches."""
    return {
        "task": "language",
        "model": {
            "width": 16,
            "depth": 2,
            "heads": 2,
            "context": 12,
            "dropout": 0.1,
            "embedding": 8,
            "vocab_chunks": 2,
        },
        "data": {"path": str(text), "lead_in": 2},
        "batch": {"size": 7, "micro": 2},
        "train": {"steps": 6},
        "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "clip_norm": 1.0},
        "sparsity": {"density": 0.3, "every": 2},
        "compute": {"threads": 1},
        "log": {"progress": False, "level": "warning"},
        **sections,
    }


def tiny_task(files=None, model=None, **data):
    model = {"width": 16, "depth": 2, "heads": 2, "context": 8, **(model or {})}
    return make(LanguageConfig(task="language", model=model, data=data), files or {})


def everything(sequences, epoch=0):
    return sequences.fetch(torch.arange(len(sequences)), epoch)


def counted(sequences, epoch=0):
    tokens = everything(sequences, epoch)[1].tokens
    return tokens[tokens != -100].tolist()


def reference_logits(weights, tokens, heads):
    """What the model should compute, from a dense state dict."""

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias")) if f"{name}.weight" in weights else x

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def rotate(x):
        length, size = x.shape[-2:]
        angle = torch.tensor([[p / 10_000 ** (i / size) for i in range(0, size, 2)] for p in range(length)]).to(x)
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1).flatten(-2)

    x = linear(weights["embedding.tokens.weight"][tokens], "embedding.project")
    future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
    for layer in sorted({name.partition(".")[0] for name in weights if name.startswith("layer")}):
        fused = linear(norm(x, f"{layer}.attention_norm"), f"{layer}.attention.qkv")
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in fused.chunk(3, -1))
        scores = (rotate(q) @ rotate(k).mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf)
        x = x + linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), f"{layer}.attention.out")
        x = x + linear(F.gelu(linear(norm(x, f"{layer}.ffn_norm"), f"{layer}.ffn_in")), f"{layer}.ffn_out")
    return linear(norm(x, "head.norm"), "head.project") @ weights["embedding.tokens.weight"].T
