"""The share of a step that the run's checks take: the digest of what it reads, and that its folder is still its own.

The data set is a user's own, and the run is one epoch, so every micro-batch is digested. Later epochs and built-in data
have no digest to take. The checks are timed where they run, since two whole runs differ by more than the checks cost.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from engine_runs import train_quietly
from harness import machine_line, markdown_table
from torch import nn

import regrow
from regrow.runs.lock import Lock
from regrow.training.provenance import Provenance

BATCH = 64


def small_convnet() -> nn.Module:
    layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))


MODELS = {
    "MLP, 64-300-100-10": ((64,), lambda: mlp(64)),
    "MLP, 784-300-100-10": ((784,), lambda: mlp(784)),
    "Two convolutions on 3 x 64 x 64": ((3, 64, 64), small_convnet),
}


def share_of_checks(shape: tuple[int, ...], model: Callable[[], nn.Module], steps: int) -> tuple[float, float]:
    """The seconds of a step, and those of its checks."""
    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - start)
            return result

        return call

    data = [(sample, index % 10) for index, sample in enumerate(torch.randn(BATCH, *shape))] * steps
    recipe = {"task": lambda _: regrow.Task(model(), data, loss=F.cross_entropy), "batch.size": BATCH}
    with (
        patch.object(Provenance, "note", timed(Provenance.note)),
        patch.object(Lock, "require_still_ours", timed(Lock.require_still_ours)),
    ):
        result = train_quietly(recipe, {"compute.threads": 1})
    return result["time_to_train"] / steps, sum(spent) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    rows = []
    for name, (shape, model) in MODELS.items():
        step, checks = share_of_checks(shape, model, steps)
        rows.append((name, f"{1e6 * step:.0f}", f"{1e6 * checks:.0f}", f"{checks / step:.1%}"))
    print(f"{machine_line()}, one thread\n")
    print(markdown_table(("Model", "Step, µs", "Checks, µs", "Share"), rows))


if __name__ == "__main__":
    main()
