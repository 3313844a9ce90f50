"""Tasks that each show one way in which a layout could change a result."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import TensorDataset
from training_cases import (
    TAGGING,
    Scale,
    Sentences,
    pad,
    tagger,
    tagging,
    train,
)

import regrow
from regrow.runs.checkpoint import read_checkpoint
from regrow.sparse.stored import densify, restore


class Sometimes(nn.Module):
    """Has a parameter that only large inputs use, and one that none does."""

    def __init__(self):
        super().__init__()
        self.always, self.large, self.never = Scale(0.5), Scale(0.7), Scale()

    def forward(self, x):
        return self.large(self.always(x)) if x.max() > 0.85 else self.always(x)


def patchy_model():
    return nn.Sequential(Scale().requires_grad_(False), Sometimes(), Scale(0.9))


def patchy(config):
    return regrow.Task(patchy_model(), TensorDataset(torch.arange(1, 13) / 12, torch.ones(12)), loss=F.mse_loss)


class Add(nn.Module):
    def __init__(self, gradient):
        super().__init__()
        self.weight, self.gradient = nn.Parameter(torch.zeros(())), gradient

    def forward(self, x):
        return x + self.gradient * self.weight


def three_and_four(config):
    """Gradients of 1 + 2 for a tied weight, in the first and last block, and of 4 for the one between."""
    model = nn.Sequential(Add(1), Add(4), Add(2))
    model[2].weight = model[0].weight
    return regrow.Task(model, TensorDataset(torch.zeros(2), torch.zeros(2)), loss=lambda output, _: output.mean())


def overflowing(config):
    """Only the last micro-batch of the second step overflows, and only in the gradient of the first block."""
    x = torch.randn(12, 8)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Trap(), nn.Linear(8, 2))
    marks = torch.zeros(12, dtype=torch.bool).index_fill(0, torch.tensor(7), True)
    blocks = {"first": Marked(model[0]), "trap": model[2], "norm": model[1], "last": model[3]}
    data = [((x[index], marks[index]), index % 2) for index in range(12)]
    return regrow.Task(nn.ModuleList(blocks.values()), data, loss=F.cross_entropy, blocks=blocks)


class Marked(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, value):
        return self.inner(value[0]), value[1]


class Trap(nn.Module):
    def forward(self, value):
        hidden, marks = value
        if marks.any() and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * math.inf)
        return hidden


OVERFLOW = {
    "data.shuffle": False,
    "batch.size": 4,
    "batch.micro": 2,
    "precision.mode": "fp16-mixed",
    "precision.loss_scale": "dynamic",
    "optimizer.name": "adam",
    "sparsity": {"density": 0.5, "every": 1},
    "checkpoint.every": 1,
    "log.every": 1,
    "train.steps": 3,
}


def gently(make):
    """The same task with a loss so small that the first dynamic scale fits it."""

    def scaled(config):
        task = make(config)
        loss = lambda output, target: task.loss(output, target) / 4096  # noqa: E731
        return regrow.Task(task.model, task.train, loss=loss, blocks=task.blocks)

    return scaled


def with_spectral_norm(config):
    model = nn.Sequential(nn.Linear(3, 3), spectral_norm(nn.Linear(3, 1)))
    return regrow.Task(model, TensorDataset(torch.randn(8, 3), torch.randn(8, 1)), loss=F.mse_loss)


def unlike(what):
    def make(config):
        rank = dist.get_rank()
        data = TensorDataset(torch.ones(4) + rank * (what == "data"), torch.ones(4))
        return regrow.Task(Scale(1.0 + rank * (what == "weights")), data, loss=F.mse_loss)

    return make


class Drifting(Scale):
    """Changes its state only on an input that the trial pass does not meet."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if x.max() == 8:
            self.seen += 1
        return super().forward(x)


def drifting(config):
    return regrow.Task(Drifting(), TensorDataset(torch.arange(1.0, 9), torch.ones(8)), loss=F.mse_loss)


def held_by_each_process(out):
    models = []

    def make(config):
        task = tagging(config)
        models.append(task.model)
        return task

    train(TAGGING | {"task": make}, out, {"layout.split": ["second"], "train.steps": 1})
    held = [None, None]
    dist.all_gather_object(held, {name for name, tensor in models[0].state_dict().items() if tensor.numel()})
    return held


def under_ddp(start):
    """The plain recipe in a loop of one's own, with each rank on every other sample."""
    checkpoint, model, data = read_checkpoint(start), tagger(noisy=False), Sentences(25, seed=1, noisy=False)
    restore(model, checkpoint.sparse)
    model.load_state_dict(checkpoint.model)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    regrower = regrow.Regrower(model, optimizer, total_steps=6, every=2)
    for first in (0, 11, 22) * 2:
        items = data.items[first : first + 11]
        tokens, labels = pad(items[dist.get_rank() :: 2])
        summed = F.cross_entropy(wrapped(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
        optimizer.zero_grad()
        (2 * summed / (pad(items)[1] != -100).sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        regrower.step()
    return densify(model.state_dict(), checkpoint.sparse)
