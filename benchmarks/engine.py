"""What the engine adds to a step, on a model so small that little else is left to time.

It has to be as fast as a bare PyTorch loop over a DataLoader, and take at most 1.3 times as long as one over ready-made
batches. The engine runs with its defaults, so it also shuffles, checks that all is finite and writes its metrics.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice, repeat
from statistics import median

import torch
import torch.nn.functional as F
from harness import machine_line, markdown_table
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import regrow

BATCH, SAMPLES = 64, 64 * 100
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
    "adamw": (torch.optim.AdamW, {"lr": 0.001, "weight_decay": 0.01}),
}


class TimedLoss:
    """Every peer calls its loss once a step, so the time between two calls is all that a step costs."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.moments: list[float] = []

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        self.moments.append(self._clock())
        return F.cross_entropy(output, target)

    def seconds_a_step(self) -> float:
        """After the first tenth, which warms up."""
        warm = self.moments[len(self.moments) // 10 :]
        return (warm[-1] - warm[0]) / (len(warm) - 1)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))


def bare_loop(epoch: Iterable[list[Tensor]], loss: TimedLoss, name: str, steps: int, *, fused: bool = False) -> None:
    model, (kind, settings) = mlp(), OPTIMIZERS[name]
    optimizer = kind(model.parameters(), **settings, fused=fused or None)
    for inputs, target in islice(chain.from_iterable(repeat(epoch)), steps):
        optimizer.zero_grad()
        loss(model(inputs), target).backward()
        optimizer.step()


def engine(data: TensorDataset, loss: TimedLoss, name: str, steps: int) -> None:
    config = {
        "task": lambda _: regrow.Task(mlp(), data, loss=loss),
        "batch": {"size": BATCH},
        "train": {"steps": steps},
        "optimizer": {"name": name, **OPTIMIZERS[name][1]},
        "compute": {"device": "cpu", "threads": torch.get_num_threads()},
        "log": {"level": "warning"},
    }
    with tempfile.TemporaryDirectory() as out:
        regrow.train(config, {"out": out})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it suits only one thread")
    args = parser.parse_args()

    torch.manual_seed(0)
    data = TensorDataset(torch.randn(SAMPLES, 64), torch.randint(10, (SAMPLES,)))
    loader = DataLoader(data, BATCH, shuffle=True)
    peers = {
        "DataLoader": partial(bare_loop, loader),
        "ready-made": partial(bare_loop, list(loader)),
        "ready-made, fused": partial(bare_loop, list(loader), fused=True),
    }
    runs = {"regrow": partial(engine, data), **peers}

    rows = []
    for threads in args.threads:
        torch.set_num_threads(threads)
        for optimizer in args.optimizers:
            seconds: dict[str, list[float]] = {name: [] for name in runs}
            for name in [*runs] * args.rounds:
                loss = TimedLoss(time.process_time if args.cpu_time else time.perf_counter)
                runs[name](loss, optimizer, args.steps)
                seconds[name].append(loss.seconds_a_step())
            ours = median(seconds["regrow"])
            ratios = [f"{ours / median(seconds[name]):.2f}" for name in peers]
            rows.append((threads, optimizer, f"{1e6 * ours:.0f}", *ratios))

    print(f"{machine_line()}\n")
    print(markdown_table(("Threads", "Optimiser", "Step, µs", *(f"Time against {name}" for name in peers)), rows))


if __name__ == "__main__":
    main()
