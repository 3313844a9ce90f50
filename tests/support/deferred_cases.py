"""A task that defers its weights, and counts how many of them are in memory."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import TensorDataset
from training_cases import train

import regrow
from regrow.base.deferred import settle

WIDTH, DEPTH, TOKENS = 16, 4, 10
LAYER = 2 * WIDTH * WIDTH
"""The weights in the matrices of one block."""

SETTINGS = {"train.steps": 3, "batch.size": 8, "batch.micro": 2, "optimizer.name": "adamw", "optimizer.lr": 0.01}

alive = []
peaks = []
"""How many weights of the blocks' matrices were in memory, each time that one was made."""


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("gain", torch.empty(WIDTH), persistent=False)

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


class Head(nn.Module):
    """It reads the table without calling the module that holds it."""

    def __init__(self, table):
        super().__init__()
        self.table = nn.Linear(WIDTH, TOKENS, bias=False)
        self.table.weight = table.weight

    def forward(self, x):
        return x @ self.table.weight.T


def initialize(name, tensor):
    if name.endswith("gain"):
        tensor.copy_(torch.linspace(0.5, 1, WIDTH))
        return
    tensor.normal_(std=0.3)
    if name.endswith(("up.weight", "down.weight")):
        alive.append((StorageWeakRef(tensor.untyped_storage()), tensor.numel()))
        peaks.append(sum(size for storage, size in alive if not storage.expired()))


def meta_model(**table):
    with torch.device("meta"):
        embedding = nn.Embedding.from_pretrained(torch.empty(TOKENS, WIDTH), freeze=False, **table)
        return nn.Sequential(embedding, *(Layer() for _ in range(DEPTH)), Head(embedding))


def make(config):
    """With `model.args.whole`, the same weights are in an ordinary model."""
    args = dict(config.model.args)
    whole = args.pop("whole", False)
    model = meta_model(**args)
    regrow.defer_weights(model, initialize)
    if whole:
        settle(model.parameters())
    tokens = torch.arange(40) * 7 % TOKENS
    data = TensorDataset(tokens, (tokens * 3 + 1) % TOKENS)
    return regrow.Task(model, data, data, loss=F.cross_entropy, blocks=dict(model.named_children()))


def bits(folder, settings, **options):
    alive.clear()
    peaks.clear()
    return train(make, folder, SETTINGS | settings, **options)["weights_sha256"]


class Peak(regrow.Callback):
    """Writes down the most weights that this process held before its first step, and those that it holds then."""

    def __init__(self, stem):
        self.stem = stem

    def on_start(self, event):
        now = sum(size for storage, size in alive if not storage.expired())
        Path(f"{self.stem}-rank{event.rank}.txt").write_text(f"{max(peaks, default=0)} {now}")
