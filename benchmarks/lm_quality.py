"""Validation loss of dense and sparse transformers, at equal steps and at equal seconds, each with a tuned rate.

`search` gives every method the same number of steps, on one thread, and doubles or halves its rate until both
neighbours are worse. It may share the machine, with another search on another corpus too. `final` needs a quiet
machine: it gives every method a whole schedule of the same seconds, prints the table and draws the plot. Both go on
from where they were stopped.
"""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from engine_runs import QUIET, step_seconds
from harness import machine_line, markdown_table

import regrow
from regrow.data.cache import exclusive
from regrow.distributed.launch.cores import default_threads
from regrow.runs.metrics import read_records

FIRST_RATES = {"dense": 1e-3, "small dense": 2e-3, "static": 4e-3, "SET": 4e-3, "RigL": 4e-3}
HEAD_WIDTH, REGROW_EVERY = 32, 50


@dataclass(frozen=True)
class Outcome:
    lr: float
    result: dict[str, Any]
    curve: list[dict[str, Any]]

    @property
    def loss(self) -> float:
        return self.result["val"]["loss"] if self.result else math.inf


@dataclass(frozen=True)
class Study:
    work: Path
    width: int
    depth: int
    block: int

    def recipe(self, method: str, width: int | None = None) -> dict[str, Any]:
        width = width or (self.small_width() if method == "small dense" else self.width)
        sparsity = {"density": 0.1, "block": self.block, "method": method, "every": REGROW_EVERY, "until": 0.75}
        return {
            "task": "language",
            "model": {"width": width, "depth": self.depth, "heads": width // HEAD_WIDTH, "context": 128},
            "data": {"holdout": 0.03},
            "batch": {"size": 8},
            "optimizer": {"name": "adamw", "betas": [0.9, 0.95], "weight_decay": 0.1, "clip_norm": 1.0},
            "schedule": {"name": "cosine", "warmup": "10%"},
            "sparsity": None if "dense" in method else sparsity,
        }

    def measured(self, name: str, measure: Callable[[], Any]) -> Any:
        """A measurement that later runs depend on, so it is made only once."""
        file = self.work / f"{name}.json"
        with exclusive(file):
            if not file.exists():
                file.write_text(json.dumps(measure()))
        return json.loads(file.read_text())

    def small_width(self) -> int:
        """The width of the dense model whose step takes as long as the sparse one's."""

        def fastest_step(method: str, width: int) -> float:  # which other work on the machine disturbs least
            return min(step_seconds(self.recipe(method, width), {"compute.threads": 1}, 8))

        def measure() -> int:
            aim, gaps = fastest_step("RigL", self.width), {}
            for width in range(2 * HEAD_WIDTH, self.width + 1, HEAD_WIDTH):
                gaps[width] = math.log(fastest_step("dense", width) / aim)
                if gaps[width] > 0:
                    break
            return min(gaps, key=lambda width: abs(gaps[width]))

        return self.measured("small-width", measure)

    def train(self, corpus: Path, method: str, lr: float, steps: int, threads: int, points: int) -> Outcome:
        out = self.work / name_of(corpus) / f"{method}-lr{lr:g}-{steps}steps-{threads}threads".replace(" ", "-")
        settings = {"data.path": str(corpus), "optimizer.lr": lr, "train.steps": steps, "compute.threads": threads}
        recording = {"out": str(out), "eval.every": f"{100 / points}%"}
        try:
            result = regrow.train(self.recipe(method), {**QUIET, **settings, **recording})
        except regrow.RunError as error:
            print(f"{out}: {error}", flush=True)
            return Outcome(lr, {}, [])
        return Outcome(lr, result, [line for line in read_records(out) if "val" in line])

    def tuned(self, corpus: Path, method: str, steps: int) -> list[Outcome]:
        """A run at each rate that was tried, the best first."""
        tried: dict[float, Outcome] = {}
        best = FIRST_RATES[method]
        while untried := [lr for lr in (best, 2 * best, best / 2) if lr not in tried]:
            tried[untried[0]] = self.train(corpus, method, untried[0], steps, threads=1, points=4)
            best = min(tried, key=lambda lr: tried[lr].loss)
        return sorted(tried.values(), key=lambda outcome: outcome.loss)

    def timed(self, corpus: Path, method: str, lr: float, seconds: float, threads: int) -> Outcome:
        def measure() -> float:
            return fmean(step_seconds(self.recipe(method), {"compute.threads": threads}, REGROW_EVERY))

        steps = round(seconds / self.measured(f"step-{method}-{threads}threads".replace(" ", "-"), measure))
        return self.train(corpus, method, lr, steps, threads, points=8)


Outcomes = dict[str, dict[str, Outcome]]
"""By corpus and method."""


def name_of(corpus: Path) -> str:
    return corpus.name.partition(".")[0]


def table(by_steps: Outcomes, by_seconds: Outcomes) -> str:
    header = ("Corpus", "Model", "Weights", "Rate", "Loss at equal steps")
    header += ("Loss at equal seconds", "Bits a byte", "Steps", "Seconds")
    rows = []
    for corpus, outcomes in by_seconds.items():
        for method, timed in outcomes.items():
            searched, result = by_steps[corpus][method], timed.result
            row = [corpus, method, f"{searched.result['nonzeros']:,}", f"{timed.lr:g}", f"{searched.loss:.3f}"]
            if result:
                row += [f"{timed.loss:.3f}", f"{result['val']['bits_per_byte']:.3f}", result["step"]]
                row.append(f"{result['seconds']:.0f}")
            rows.append(row if result else [*row, "diverged", "", "", ""])
    return markdown_table(header, rows)


def plot(by_steps: Outcomes, by_seconds: Outcomes, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4 * len(by_steps)), layout="constrained")
    for corpus, row in zip(by_steps, figure.subplots(len(by_steps), 2, squeeze=False, sharey="row"), strict=True):
        for axes, outcomes, key in zip(row, (by_steps, by_seconds), ("step", "seconds"), strict=True):
            for method, outcome in outcomes[corpus].items():
                x, y = [line[key] for line in outcome.curve], [line["val"]["loss"] for line in outcome.curve]
                axes.plot(x, y, "--" if "dense" in method else "-", marker=".", label=method)
            unit = "steps" if key == "step" else "seconds of training"
            axes.set(title=f"{corpus}, equal {unit.split()[0]}", xlabel=unit, xlim=(0, None))
            axes.grid(alpha=0.3)
        row[0].set_ylabel("validation loss, nats a byte")
    figure.axes[0].legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=["search", "final"])
    parser.add_argument("corpora", type=Path, nargs="+", help="text files or folders; the end of each validates")
    parser.add_argument("--work", type=Path, default=Path("runs/lm-quality"))
    parser.add_argument("--plot", type=Path, default=Path("docs/lm-quality.png"))
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--block", type=int, default=1)
    parser.add_argument("--steps", type=int, default=240, help="of each run of the search")
    parser.add_argument("--seconds", type=float, default=50, help="of each final run")
    parser.add_argument("--threads", type=int, default=default_threads(), help="of each final run")
    args = parser.parse_args()
    study = Study(args.work / f"{args.width}x{args.depth}-block{args.block}", args.width, args.depth, args.block)
    study.work.mkdir(parents=True, exist_ok=True)

    by_steps: Outcomes = {name_of(corpus): {} for corpus in args.corpora}
    by_seconds: Outcomes = {name: {} for name in by_steps}
    for corpus in args.corpora:
        for method in FIRST_RATES:
            best, *_ = tried = study.tuned(corpus, method, args.steps)
            losses = ", ".join(f"{each.lr:g}: {each.loss:.3f}" for each in sorted(tried, key=lambda each: each.lr))
            print(f"{name_of(corpus)}, {method}, loss by rate: {losses}", flush=True)
            by_steps[name_of(corpus)][method] = best
            if args.phase == "final":
                by_seconds[name_of(corpus)][method] = study.timed(corpus, method, best.lr, args.seconds, args.threads)

    if args.phase == "final":
        print(f"\n{machine_line()}, {args.threads} thread(s)")
        print(f"{args.depth} layers of width {args.width} (small dense: {study.small_width()})", end=", ")
        print(f"density 0.1, block {args.block}; {args.steps} steps or about {args.seconds:g} seconds\n")
        print(table(by_steps, by_seconds))
        plot(by_steps, by_seconds, args.plot)


if __name__ == "__main__":
    main()
