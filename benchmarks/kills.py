"""Kill a random rank of a 2 x 2 run at 20 random moments, and compare its bits with an unbroken one-process run's.

    python benchmarks/kills.py
    python benchmarks/kills.py --saves

Nearly all the time goes into starting four processes after each kill. With `--saves` there are 50 kills, each in the
middle of a save, and each resume takes a random layout. Its processes are forks of this script, which start quickly.
The exit status is 1 if anything differs.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import machine_line, markdown_table
from torch import nn
from torch.utils.data import TensorDataset

import regrow
from regrow.runs.checkpoint import checkpoints_of, verify
from regrow.runs.durable import PARTIAL
from regrow.runs.folder import newest_step
from regrow.runs.metrics import read_records

PROCESSES = 4
LOST_CONTACT = 3  # an exit status
STEPS_PER_KILL = 8
SPARE_STEPS = 60  # after the last kill's turn, so that the run cannot finish while it is being aimed at
PATIENCE_SECONDS = 300
LAYOUTS = [(1, 1), (2, 1), (1, 2), (1, 3), (2, 2)]  # replicas and stages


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
        "train": {"steps": steps, "ema": 0.9},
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


def work(settings: dict, store: Path, rank: int, size: int) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(str(store), size), rank=rank, world_size=size)
    try:
        regrow.train(settings)
    except regrow.RunError as error:
        sys.exit(LOST_CONTACT if "lost contact" in str(error) else str(error))


def fork_ranks(settings: dict, store: Path, draw: random.Random) -> tuple[list[multiprocessing.Process], str]:
    """The processes of a random layout, and its name."""
    replicas, stages = draw.choice(LAYOUTS)
    settings = settings | {"layout": {"replicas": replicas, "stages": stages, "shard_optimizer": draw.random() < 0.5}}
    size, context = replicas * stages, multiprocessing.get_context("fork")
    ranks = [context.Process(target=work, args=(settings, store, rank, size), daemon=True) for rank in range(size)]
    for rank in ranks:
        rank.start()
    return ranks, f"{replicas} x {stages}"


def freeze_while_saving(writer: multiprocessing.Process, folder: Path, stale: set[Path], draw: random.Random) -> str:
    """Stop the writer at random moments, until one is in a save. Returns what lies half written or half removed."""
    while True:
        time.sleep(draw.uniform(0, 0.02))
        if not writer.is_alive():
            raise SystemExit("The run ended before all the kills were made.")
        os.kill(writer.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, writer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        for partial in partials_of(folder) - stale:
            return ", ".join(f"{file.stem} {file.stat().st_size:,}" for file in sorted(partial.iterdir())) or "nothing"
        os.kill(writer.pid, signal.SIGCONT)


def partials_of(folder: Path) -> set[Path]:
    return set(folder.glob(f"checkpoints/{PARTIAL}*"))


def kill_during_saves(settings: dict, scratch: Path, kills: int, draw: random.Random) -> list[tuple]:
    """After each kill, the other ranks must end, and the newest checkpoint from before it must be there and whole."""
    folder, made = scratch / "broken", []
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    settings = settings | {"out": str(folder)}
    for number in range(kills):
        stale, goal = partials_of(folder), (newest_step(folder) or 0) + draw.randrange(3)
        ranks, layout = fork_ranks(settings | {"checkpoint": {"every": 1, "keep": 1}}, scratch / f"store{number}", draw)
        while (newest_step(folder) or 0) < max(goal, 1) and ranks[0].is_alive():
            time.sleep(0.01)
        unfinished = freeze_while_saving(ranks[0], folder, stale, draw)
        saved, victim = newest_step(folder), draw.randrange(len(ranks))
        ranks[victim].kill()
        os.kill(ranks[0].pid, signal.SIGCONT)
        for rank in ranks:
            rank.join(PATIENCE_SECONDS)
        statuses = [rank.exitcode for rank in ranks]
        if statuses != [-signal.SIGKILL if rank == victim else LOST_CONTACT for rank in range(len(ranks))]:
            raise SystemExit(f"After rank {victim} was killed, the ranks' statuses were {statuses}.")
        if max((verify(each)["step"] for each in checkpoints_of(folder).values()), default=0) < saved:
            raise SystemExit(f"The checkpoint of step {saved} was lost.")
        made.append((layout, victim, saved, unfinished))
        print(f"kill {len(made)} of {kills}: {made[-1]}", file=sys.stderr)
    regrow.train(settings, {"checkpoint.every": None})
    if left := [
        path.name for path in (folder / "checkpoints").iterdir() if path not in checkpoints_of(folder).values()
    ]:
        raise SystemExit(f"The run left {left} among its checkpoints.")
    return made


def untimed_metrics(folder: Path) -> list[tuple]:
    return [
        (line["step"], line.get("train"), line.get("grad_norm"), line.get("regrowth", {}).get("moved"))
        for line in read_records(folder)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--saves", action="store_true", help="kill only during saves")
    parser.add_argument("--kills", type=int, help="by default 20, or 50 with --saves")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the ranks and the moments")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a process that has touched a GPU cannot be forked
    count, fire = args.kills or (50 if args.saves else 20), kill_during_saves if args.saves else train_under_fire
    settings, started = recipe(count * STEPS_PER_KILL + SPARE_STEPS), time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        unbroken = regrow.train(settings, {"out": str(scratch / "unbroken"), "checkpoint.every": None})
        kills = fire(settings, scratch, count, random.Random(args.seed))
        broken = json.loads((scratch / "broken" / "result.json").read_text())
        same = {
            "weights": broken["weights_sha256"] == unbroken["weights_sha256"],
            "checkpoints": regrow.compare(scratch / "broken", scratch / "unbroken")["same"],
            "metrics": untimed_metrics(scratch / "broken") == untimed_metrics(scratch / "unbroken"),
        }
    print(f"{machine_line()}; seed {args.seed}, {broken['step']} steps, {time.monotonic() - started:.0f} s\n")
    columns = (
        ["layout", "rank", "last saved", "bytes in the unfinished folder"] if args.saves else ["rank", "step", "while"]
    )
    print(markdown_table(["kill", *columns], [(n, *kill) for n, kill in enumerate(kills, 1)]))
    print(f"\nweights_sha256: {unbroken['weights_sha256'][:16]} unbroken, {broken['weights_sha256'][:16]} after kills")
    for what, equal in same.items():
        print(f"The {what} {'are the same, bit for bit' if equal else 'DIFFER'}.")
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main()
