"""Kill a random rank of a 2 x 2 run at 20 random moments, and compare its bits with an unbroken one-process run's.

    python benchmarks/kills.py

Nearly all the time goes into starting four processes after each kill. The exit status is 1 if anything differs.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from harness import machine_line, markdown_table
from torch import nn
from torch.utils.data import TensorDataset

import regrow
from regrow.runs.durable import PARTIAL
from regrow.runs.metrics import read_records

PROCESSES = 4
STEPS_PER_KILL = 8
SPARE_STEPS = 60  # after the last kill's turn, so that the run cannot finish while it is being aimed at
PATIENCE_SECONDS = 300


def make(config: regrow.Config) -> regrow.Task:
    """A batch norm, dropout and a sparse layer on each stage, and an embedding tied across the two."""
    words, width = 50, 64
    layers = [
        nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1)) for _ in range(4)
    ]
    model = nn.Sequential(nn.EmbeddingBag(words, width), *layers, nn.Linear(width, words))
    model[-1].weight = model[0].weight
    inputs = torch.randint(words, (500, 3))
    labels = inputs[:, 0].masked_fill(torch.rand(500) < 0.2, -100)
    return regrow.Task(model, TensorDataset(inputs, labels), loss=F.cross_entropy)


def recipe(steps: int) -> dict:
    return {
        "task": f"{Path(__file__).resolve()}:make",
        "batch": {"size": 48, "micro": 8},
        "train": {"steps": steps},
        "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0.01, "clip_norm": 1.0},
        "schedule": {"name": "cosine"},
        "sparsity": {"density": 0.25, "method": "rigl", "every": 5, "ratio": 0.3, "exclude": ["5"]},
        "compute": {"device": "cpu", "threads": 1},
        "log": {"every": 1, "level": "warning", "progress": False},
        "checkpoint": {"every": 3, "keep": 2},
    }


@dataclass(frozen=True)
class Run:
    """A `regrow train` command that this script started. Only its children are ever killed."""

    command: subprocess.Popen
    folder: Path

    def ranks(self) -> dict[int, psutil.Process]:
        """They are the children of the command's one child, which forks them in the order of their ranks."""
        try:
            forks = [fork for server in psutil.Process(self.command.pid).children() for fork in server.children()]
            return dict(enumerate(sorted(forks, key=lambda fork: (fork.create_time(), fork.pid))))
        except psutil.NoSuchProcess:
            return {}

    def step(self) -> int:
        return max((line["step"] for line in read_records(self.folder)), default=0)

    def saving(self) -> bool:
        return any(self.folder.glob(f"checkpoints/{PARTIAL}*"))

    def wait_until(self, condition: Callable[[], bool], pause: float) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.command.poll() is None and time.monotonic() < deadline:
            if condition():
                return
            time.sleep(pause)
        raise SystemExit("The run ended or hung before all the kills were made.")


def kill_once(run: Run, after_step: int, draw: random.Random) -> tuple[int, int, str]:
    """The rank that was killed, the step that the run had reached, and what it was doing."""
    after_step = max(after_step, run.step())  # until the new processes get further, the last lines are the old ones'
    run.wait_until(lambda: run.step() > after_step, pause=0.05)
    rank = draw.randrange(PROCESSES)
    before = run.ranks()
    if draw.random() < 0.5:
        run.wait_until(run.saving, pause=0.0002)
    else:
        time.sleep(draw.uniform(0, 0.05))
    doing = "saving" if run.saving() else "training"
    before[rank].kill()
    if (run.folder / "result.json").exists():
        raise SystemExit("A kill came after the run had finished.")
    run.wait_until(lambda: bool(set(run.ranks().values()) - set(before.values())), pause=0.05)
    return rank, run.step(), f"{doing}, and left half a checkpoint" if run.saving() else doing


def train_under_fire(settings: dict, scratch: Path, kills: int, draw: random.Random) -> list[tuple[int, int, str]]:
    path, folder, errors = scratch / "recipe.yaml", scratch / "broken", scratch / "stderr"
    layout = {"replicas": 2, "stages": 2, "restarts": kills}
    path.write_text(json.dumps(settings | {"layout": layout, "out": str(folder)}))
    arguments = [sys.executable, "-m", "regrow", "train", path]
    with errors.open("w") as stderr, subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=stderr) as command:
        try:
            made = []
            for after_step in sorted(draw.sample(range(kills * STEPS_PER_KILL), kills)):
                made.append(kill_once(Run(command, folder), after_step, draw))
                print(f"kill {len(made)} of {kills}: {made[-1]}", file=sys.stderr)
            if command.wait(PATIENCE_SECONDS):
                raise SystemExit(f"The run ended with status {command.returncode}.")
        finally:
            command.kill()  # its workers follow
            print(errors.read_text(), end="", file=sys.stderr)
    # The command restarts only for a worker that died without a result, so this shows that every kill hit a live run.
    noticed = [int(rank) for rank in re.findall(r"rank (\d+) was killed by SIGKILL.*restart", errors.read_text())]
    if noticed != [rank for rank, _, _ in made]:
        raise SystemExit(f"The run restarted for ranks {noticed}, which are not the ones that were killed.")
    return made


def untimed_metrics(folder: Path) -> list[tuple]:
    return [
        (line["step"], line.get("train"), line.get("grad_norm"), line.get("regrowth", {}).get("moved"))
        for line in read_records(folder)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the ranks and the moments")
    args = parser.parse_args()
    settings, started = recipe(args.kills * STEPS_PER_KILL + SPARE_STEPS), time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        unbroken = regrow.train(settings, {"out": str(scratch / "unbroken"), "checkpoint.enabled": False})
        kills = train_under_fire(settings, scratch, args.kills, random.Random(args.seed))
        broken = json.loads((scratch / "broken" / "result.json").read_text())
        same = {
            "weights": broken["weights_sha256"] == unbroken["weights_sha256"],
            "metrics": untimed_metrics(scratch / "broken") == untimed_metrics(scratch / "unbroken"),
        }
    print(f"{machine_line()}; seed {args.seed}, {broken['step']} steps, {time.monotonic() - started:.0f} s\n")
    print(markdown_table(["kill", "rank", "step", "while"], [(n, *kill) for n, kill in enumerate(kills, 1)]))
    print(f"\nweights_sha256: {unbroken['weights_sha256'][:16]} unbroken, {broken['weights_sha256'][:16]} after kills")
    for what, equal in same.items():
        print(f"The {what} {'are the same, bit for bit' if equal else 'DIFFER'}.")
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main()
