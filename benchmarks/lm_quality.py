"""Validation loss against seconds of training: the best dense transformer that a search finds, and the best sparse one.

Each side climbs its own grid, one setting at a time, until no neighbour is better. Every run has one thread, and as
many steps as fit in the budget, in fp32 or, where that is quicker, in `bf16-mixed`. The two winners then train again
with three new seeds. The results are kept in `--work`, so the search goes on from where it was stopped.

A loss depends only on the number of steps, so other work may share the machine. It only disturbs the timing from which
that number follows. `--retime` therefore times the winners again, and the table says what their steps really take.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any

from baseline import HAS_BF16
from engine_runs import QUIET, WARM_UP
from harness import machine_line, markdown_table

import regrow
from regrow.runs.metrics import read_records

HEAD_WIDTH, CONTEXT, REGROW_EVERY, TIMED_STEPS = 32, 128, 100, 30
SEEDS = (1, 2, 3)  # the search has 0
MODES = ["fp32", *["bf16-mixed"] * HAS_BF16]
WORTH_A_MOVE = 0.003  # nats
GRID = {
    "rate": [0.000125 * 2**power for power in range(10)],
    "width": [32, 64, 96, 128, 192, 256, 384, 512, 768],
    "depth": [1, 2, 3, 4, 6, 8],
    "batch": [1, 2, 4, 8, 16, 32],
}
SPARSE_GRID = GRID | {
    "density": [0.05, 0.1, 0.2, 0.35, 0.5],
    "block": ["1", "4x1", "4"],
    "method": ["static", "set", "rigl"],
}


@dataclass(frozen=True)
class Setting:
    width: int
    depth: int
    batch: int
    rate: float
    density: float | None = None
    block: str = "1"
    method: str = "set"

    def __str__(self) -> str:
        kind = f"{self.method} at {self.density:g}, block {self.block}" if self.density else "dense"
        return f"{kind}, width {self.width}, depth {self.depth}, batch {self.batch}, rate {self.rate:g}"

    def recipe(self, mode: str, every: int = REGROW_EVERY) -> dict[str, Any]:
        sparsity = {"density": self.density, "block": self.block, "method": self.method, "every": every, "until": 0.75}
        return {
            "task": "language",
            "model": {"width": self.width, "depth": self.depth, "heads": self.width // HEAD_WIDTH, "context": CONTEXT},
            "batch": {"size": self.batch},
            "optimizer": {"name": "adamw", "lr": self.rate, "betas": [0.9, 0.95], "weight_decay": 0.1, "clip_norm": 1},
            "schedule": {"name": "cosine", "warmup": "5%"},
            "sparsity": sparsity if self.density else None,
            "precision": {"mode": mode},
            "eval": {"micro": 16},
            "compute": {"threads": 1},
        }


STARTS = {
    60: (Setting(96, 2, 4, 0.004), Setting(192, 2, 4, 0.008, 0.2, "4x1")),
    300: (Setting(128, 4, 8, 0.002), Setting(192, 4, 16, 0.008, 0.5, "4")),
}


class Stopwatch(regrow.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step(self, event: Any) -> None:
        self.times.append(time.process_time())


def step_seconds(setting: Setting, mode: str) -> float:
    """The quickest step, which other work disturbs least, and its share of what a regrowth adds."""
    clock, steps = Stopwatch(), WARM_UP + TIMED_STEPS
    with TemporaryDirectory() as out:
        timing = {"out": out, "data.generated": 1_000_000, "train.steps": 100_000, "eval.enabled": False}
        regrow.train(setting.recipe(mode, every=steps), QUIET | timing, stop_at=steps + 3, callbacks=[clock])
    seconds = [after - before for before, after in pairwise(clock.times)]
    quickest = min(seconds)
    return quickest + sum(each - quickest for each in seconds[-5:]) / REGROW_EVERY * bool(setting.density)


@dataclass(frozen=True)
class Study:
    work: Path
    corpus: Path
    """A file, whose end validates, or a folder with `train` and `val` in it."""

    def kept(self, name: str, measure: Callable[[], Any]) -> Any:
        file = self.work / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(measure()))
        return json.loads(file.read_text())

    def quickest(self, setting: Setting) -> tuple[float, str]:
        """The seconds of a step, and the precision that gives them."""
        name = f"steps of {replace(setting, rate=0)}"
        return tuple(min(self.kept(name, lambda: [(step_seconds(setting, mode), mode) for mode in MODES])))

    def curve(self, setting: Setting, seconds: float, seed: int = 0) -> list[tuple[int, float]]:
        """Steps and validation losses. The search scores only the end."""
        step, mode = self.quickest(setting)
        steps, split = round(seconds / step), self.corpus.is_dir()

        def train() -> list[tuple[int, float]]:
            data = {"path": self.corpus / "train", "val_path": self.corpus / "val"} if split else {"path": self.corpus}
            with TemporaryDirectory() as out:
                run = {"out": out, "seed": seed, "train.steps": steps, "eval.every": "25%" if seed else "100%"}
                try:
                    regrow.train(setting.recipe(mode) | {"data": data}, QUIET | run)
                except regrow.RunError:  # it diverged
                    return [(steps, math.inf)]
                return [(line["step"], line["val"]["loss"]) for line in read_records(Path(out)) if "val" in line]

        return self.kept(f"{self.corpus.stem}, {setting}, {mode}, {steps} steps, seed {seed}", train)

    def climb(self, best: Setting, seconds: float) -> Setting:
        grid, losses = SPARSE_GRID if best.density else GRID, {}

        def loss(setting: Setting) -> float:
            if setting not in losses:
                losses[setting] = self.curve(setting, seconds)[-1][1]
                print(f"{seconds:g} s, {setting}: {losses[setting]:.3f}", flush=True)
            return losses[setting]

        settled = None
        while best != settled:
            settled = best
            for key, values in grid.items():
                for direction in (1, -1):
                    while 0 <= (at := values.index(getattr(best, key)) + direction) < len(values):
                        neighbour = replace(best, **{key: values[at]})
                        if loss(best) - WORTH_A_MOVE <= loss(neighbour):
                            break
                        best = neighbour
        return best


@dataclass(frozen=True)
class Finalist:
    corpus: str
    budget: float
    setting: Setting
    mode: str
    step_seconds: float
    curves: list[list[tuple[int, float]]]

    def row(self) -> tuple[object, ...]:
        steps, losses = self.curves[0][-1][0], [curve[-1][1] for curve in self.curves]
        spread = f" ± {stdev(losses):.3f}" if len(losses) > 1 else ""
        seconds = f"{steps * self.step_seconds:.0f}"
        return self.corpus, f"{self.setting}, {self.mode}", steps, seconds, f"{fmean(losses):.3f}{spread}"


def plot(finalists: list[Finalist], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for each in finalists:
        points = [*zip(*each.curves, strict=False)]
        seconds = [seeds[0][0] * each.step_seconds for seeds in points]
        losses = [fmean(loss for _, loss in seeds) for seeds in points]
        style, kind = ("C1.-", "sparse") if each.setting.density else ("C0.--", "dense")
        axes.plot(seconds, losses, style, label=kind if each.budget == finalists[0].budget else None)
    axes.set(xlabel="seconds of training on one thread", ylabel="validation loss, nats a byte", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a text file, or a folder with train and val in it")
    parser.add_argument("--also", type=Path, help="a corpus on which the first budget's winners train too, untuned")
    parser.add_argument("--seconds", type=float, nargs="+", default=[60, 300], help="the budgets")
    parser.add_argument("--retime", action="store_true")
    parser.add_argument("--work", type=Path, default=Path("runs/lm-quality"))
    parser.add_argument("--plot", type=Path, default=Path("docs/lm-quality.png"))
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    study, finalists = Study(args.work, args.corpus), []
    for seconds in args.seconds:
        nearest = min(STARTS, key=lambda budget: abs(budget - seconds))
        winners = [study.climb(setting, seconds) for setting in STARTS[nearest]]
        for each in [study, *([Study(args.work, args.also)] if args.also and not finalists else [])]:
            for setting in winners:
                step, mode = each.quickest(setting)
                step = step_seconds(setting, mode) if args.retime else step
                curves = [each.curve(setting, seconds, seed) for seed in SEEDS]
                finalists.append(Finalist(each.corpus.stem, seconds, setting, mode, step, curves))
    print(f"\n{machine_line()}, one thread\n")
    print(markdown_table(("Corpus", "Model", "Steps", "Seconds", "Loss"), [each.row() for each in finalists]))
    plot([each for each in finalists if each.corpus == args.corpus.stem], args.plot)


if __name__ == "__main__":
    main()
