"""Small tasks for the tests of training, and ways to run them and read their runs."""

import json
import os
import random
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import regrow
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.reports import read_report, write_report
from regrow.distributed.launch.supervisor import supervise
from regrow.runs.checkpoint import read_checkpoint
from regrow.sparse.stored import densify

QUIET = {"log.level": "warning", "log.progress": False, "compute.threads": 1}
IN_ORDER = {"data.shuffle": False, "optimizer.lr": 0.1, "log.every": 1, "log.window": 1}
VOCABULARY, WIDTH = 11, 16


def train(task, out, settings=None, **options):
    """Train `task`, a function or a whole config, with dotted `settings`."""
    config = task if isinstance(task, dict) else {"task": task}
    return regrow.train(config, {**QUIET, "out": str(out), **(settings or {})}, **options)


def weights_of(run):
    """The dense weights of a run's last checkpoint."""
    checkpoint = read_checkpoint(run)
    return densify(checkpoint.model, checkpoint.sparse)


def lines_of(run, key="train"):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def untimed(run):
    def kept(line):
        if type(line) is not dict:
            return line
        return {key: kept(value) for key, value in line.items() if "second" not in key and "memory" not in key}

    return [kept(line) for line in lines_of(run, "step")]


def files_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def on_processes(count, calls, preload=()):
    """Rank 0's result or refusal for each of `calls`, all made in one set of processes, since starting them is slow."""
    modules = ["regrow.jobs.train.run", *preload]
    return supervise(lambda _: _outcomes(calls), LayoutSection(replicas=count), count, 1, preload=modules)


def on_interpreters(count, calls, folder):
    """The same in processes that are no forks of one parent. As on several hosts, each orders a set in its own way."""

    def job(rank):
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=count)
        write_report(folder / f"outcomes{rank}", _outcomes(calls))
        dist.destroy_process_group()

    (folder / "job").write_bytes(cloudpickle.dumps(job))
    script = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))(int(sys.argv[2]))"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    with ExitStack() as stack:
        ranks = []
        for rank in range(count):
            command = [sys.executable, "-c", script, folder / "job", str(rank)]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environ | {"PYTHONHASHSEED": str(rank)})))
            stack.callback(ranks[-1].kill)
        assert [process.wait() for process in ranks] == [0] * count
    return read_report(folder / "outcomes0")


def _outcomes(calls):
    outcomes = {}
    for name, call in calls.items():
        try:
            outcomes[name] = call()
        except (regrow.InputError, regrow.RunError) as error:
            outcomes[name] = error
    return outcomes


# A model with everything in it that has made a layout change a result.


class Sentences:
    """Of uneven lengths and with uneven numbers of labels, some with none."""

    def __init__(self, count, seed, noisy):
        generator = torch.Generator().manual_seed(seed)
        self.noisy, self.items = noisy, []
        for index in range(count):
            tokens = torch.randint(1, VOCABULARY, (3 + index % 4,), generator=generator)
            unlabelled = torch.rand(len(tokens), generator=generator) < (1.0 if index % 5 == 2 else 0.4)
            self.items.append((tokens, tokens.roll(1).masked_fill(unlabelled, -100)))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        tokens, labels = self.items[index]
        if self.noisy:
            tokens = tokens.clone()
            tokens[:3] = torch.tensor([random.randrange(1, 9), np.random.randint(1, 9), torch.randint(1, 9, ())])
        return tokens, labels


def pad(items):
    tokens, labels = zip(*items, strict=True)
    return pad_sequence(tokens, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=-100)


class Embed(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens), tokens != 0


class Mix(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.norm = nn.BatchNorm1d(24) if noisy else nn.Identity()
        self.dropout = nn.Dropout(0.2 if noisy else 0.0)

    def forward(self, value):
        hidden, real = value
        inner = self.norm(self.up(hidden).transpose(1, 2)).transpose(1, 2)
        hidden = hidden + self.down(self.dropout(F.gelu(inner))) * real[..., None]
        return hidden.transpose(0, 1).contiguous().transpose(0, 1), real  # in strides that the wire would not keep


class Head(nn.Linear):
    def forward(self, value):
        return super().forward(value[0])


def tagger(noisy):
    model = nn.Sequential()
    for name, block in {
        "embed": Embed(VOCABULARY, WIDTH),
        "first": Mix(noisy),
        "second": Mix(noisy),
        "head": Head(WIDTH, VOCABULARY),
    }.items():
        model.add_module(name, block)
    model.head.weight = model.embed.weight
    nn.init.normal_(model.embed.weight, std=0.3)
    return model


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def token_accuracy(logits, labels):
    return {"accuracy": ((logits.argmax(-1) == labels).sum(), (labels != -100).sum())}


def tagging(config):
    noisy = config.model.args.get("noisy", True)
    data = Sentences(25, seed=1, noisy=noisy), Sentences(7, seed=2, noisy=False)
    return regrow.Task(tagger(noisy), *data, token_loss, metrics=token_accuracy, collate=pad)


TAGGING = {
    "task": f"{__file__}:tagging",
    "batch": {"size": 11, "micro": 2},  # six micro-batches, the last short; then a last batch of three samples
    "train": {"epochs": 3},
    "optimizer": {"name": "adamw", "lr": 0.02, "weight_decay": 0.1, "clip_norm": 0.5},
    "schedule": {"name": "cosine", "warmup": 2},
    "sparsity": {"density": 0.3, "every": 2, "exclude": ["head"]},
    "log": {"every": 1, "window": 2},
    "eval": {"every": 4},
}
PLAIN_TAGGING = {
    "task": f"{__file__}:tagging",
    "model": {"args": {"noisy": False}},
    "data": {"shuffle": False},
    "batch": {"size": 11, "micro": 2},
    "train": {"steps": 6},
    "optimizer": {"name": "sgd", "lr": 0.5, "momentum": 0.9, "clip_norm": 0.5},
    "sparsity": {"density": 0.3, "every": 2, "exclude": ["head"]},
}


# Tasks whose results can be worked by hand.


class Scale(nn.Module):
    def __init__(self, weight=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weight))

    def forward(self, x):
        return self.weight * x


def line(count=16, frozen_blocks=0):
    """y = w x, with w = 1, on x = 1..count and y = 0."""

    def make(config):
        model = nn.Sequential(*(Scale().requires_grad_(False) for _ in range(frozen_blocks)), Scale())
        return regrow.Task(model, TensorDataset(torch.arange(1.0, count + 1), torch.zeros(count)), loss=F.mse_loss)

    return make


def one_wrong_of(count):
    def make(config):
        logits, labels = torch.eye(2)[[0] * count], torch.tensor([1] + [0] * (count - 1))
        data = TensorDataset(logits, labels)
        return regrow.Task(nn.Sequential(Scale(), Scale()), data, data, F.cross_entropy, metrics=token_accuracy)

    return make
