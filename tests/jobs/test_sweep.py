"""Grids of runs, on a task whose scores can be worked by hand."""

import csv
import io
import json
import multiprocessing
import os
import re
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from report_cases import Page
from torch import nn
from torch.utils.data import TensorDataset

import regrow
from regrow.cli.main import main

SHORT = {"train.steps": 2, "optimizer.name": "sgd", "optimizer.momentum": 0, "compute.threads": 1}
SHORT |= {"log.progress": False, "log.level": "warning"}
FLAGS = " ".join(f"--{key} {value}" for key, value in SHORT.items())


def make(config):
    """y = w x on x = 1 and y = 0, from w = 1 + seed. The loss is w squared, and a step multiplies w by 1 - 2 lr."""
    if config.model.args.get("fail") == os.environ.get("RANK", "here"):
        raise ZeroDivisionError("no such model")
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1 + config.seed)
    data = TensorDataset(torch.ones(4, 1), torch.zeros(4, 1))
    return regrow.Task(model, data, data, F.mse_loss)


def loss_after(steps, lr, seed):
    return ((1 + seed) * (1 - 2 * lr) ** steps) ** 2


def sweep(vary, settings=None, **options):
    return regrow.sweep({"task": make}, vary, SHORT | (settings or {}), **options)


def command(line, status=0):
    result = CliRunner().invoke(main, ["sweep", "task.yaml", *shlex.split(f"{FLAGS} {line}")], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


class Steps(regrow.Callback):
    def __init__(self, signal_at=None):
        self.seen, self.signal_at = [], signal_at

    def on_step(self, event):
        self.seen.append(event.step)
        if len(self.seen) == self.signal_at:
            signal.raise_signal(signal.SIGTERM)


class Counting(regrow.Callback):
    count = 0

    def on_step(self, event):
        self.count += 1
        if self.count == 1:
            event.stop()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task.yaml").write_text(f"task: {__file__}:make")


def test_seeds_are_pooled_and_the_report_names_the_groups_by_what_varies(tmp_path):
    result = sweep({"seed": range(3), "optimizer.lr": [0.1, 0.25]}, {"out": "grid"})
    assert [each["settings"] for each in result["results"]] == [{"optimizer.lr": 0.1}, {"optimizer.lr": 0.25}]
    for each, lr in zip(result["results"], (0.1, 0.25), strict=True):
        losses = [loss_after(2, lr, seed) for seed in range(3)]
        assert each["val"] == {
            "loss": pytest.approx({"mean": statistics.mean(losses), "std": statistics.stdev(losses)})
        }
        assert [run["out"] for run in each["runs"]] == [f"grid/optimizer.lr={lr},seed={seed}" for seed in range(3)]
    rows = Page("grid", tmp_path).csv
    assert [(row["name"], row["runs"]) for row in rows] == [("optimizer.lr=0.1", "3"), ("optimizer.lr=0.25", "3")]


def test_a_grid_that_is_respelled_reordered_and_grown_trains_only_its_new_runs():
    first = json.loads(command("--vary optimizer.lr=1e-1 --vary 'eval.every=1 epoch' --json").stdout)
    steps, grown = Steps(), {"eval.every": ["1.0 epochs"], "optimizer.lr": [0.25, 0.1]}
    second = regrow.sweep("task.yaml", grown, SHORT, callbacks=steps)
    assert steps.seen == [1, 2]
    assert second["results"][1] == first["results"][0]


@pytest.mark.parametrize("signal_at", [1, 2], ids=["within a run", "in its last step"])
def test_a_stop_signal_ends_the_sweep_and_the_same_call_resumes(signal_at):
    steps = Steps(signal_at)
    with pytest.raises(regrow.Interrupted, match="SIGTERM"):
        sweep({"seed": [0, 1]}, {"optimizer.lr": 0.25}, callbacks=[steps])
    assert len(steps.seen) == signal_at
    (result,) = sweep({"seed": [0, 1]}, {"optimizer.lr": 0.25}, callbacks=[steps])["results"]
    assert steps.seen == [1, 2, 1, 2]
    assert [run["val"]["loss"] for run in result["runs"]] == [1 / 16, 4 / 16]


def test_the_signal_that_ends_a_forked_worker_does_not_end_the_sweep():
    def work(ready):
        ready.set()
        time.sleep(60)

    class Forking(regrow.Callback):
        def on_end(self, event):
            context = multiprocessing.get_context("fork")
            worker = context.Process(target=work, args=[ready := context.Event()])
            worker.start()
            ready.wait()
            worker.terminate()
            worker.join()

    assert len(sweep({"seed": [0, 1]}, callbacks=Forking)["results"][0]["runs"]) == 2


def test_a_callback_starts_each_run_from_the_same_state():
    (result,) = sweep({"seed": [0, 1]}, {"callbacks": [Counting()]})["results"]
    assert [run["step"] for run in result["runs"]] == [1, 1]


def test_it_goes_on_past_a_failure_and_says_which_and_why():
    result = command("--vary model.args.fail=here,never --optimizer.lr 0.25 --out grid", status=1)
    assert [line.split() for line in result.stdout.splitlines()] == [
        ["model.args.fail", "runs", "val.loss"],
        ["here", "0"],
        ["never", "1", "0.0625"],
    ]
    assert result.stderr.endswith("grid/model.args.fail=here: ZeroDivisionError: no such model\n")


def test_any_values_get_safe_and_distinct_folders_and_stay_text():
    values = ["=1+1", "../a", "a", "A", "1", 1, "x" * 300, "x" * 301, "b,c", [1, [2, 3]], "\x1b[2J\n"]
    line = f"--vary {shlex.quote('model.args.note=' + json.dumps(values)[1:-1])} --out grid"
    rows = list(csv.reader(io.StringIO(command(f"{line} --csv").stdout)))
    assert rows[0] == ["model.args.note", "runs", "val.loss", "val.loss.std"]
    assert [row[0] for row in rows[1:]] == ["'=1+1", *map(str, values[1:-1]), "\\x1b[2J\n"]
    names = {path.parent.name.lower() for path in Path("grid").glob("*/result.json")}
    assert len(names) == len(values)
    assert all(re.fullmatch(r"model\.args\.note=[\w~-]{1,60}", name) for name in names)
    assert len(command(line).stdout.splitlines()) == 1 + len(values)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs a setting to vary"),
        ("--vary seed", "write KEY=A,B,C"),
        ("--vary seed=", "a value is empty"),
        ("--vary seed=0,,1", "a value is empty"),
        ("--vary layout.split=[1,2", "brackets do not match"),
        ("--vary optimizer.lr=0.1,1e-1", "same run twice"),
        ("--vary 'eval.every=0.5,50%'", "same run twice"),
        ("--vary seed=0 --vary seed=1", "seed is varied twice"),
        ("--vary batch.drop-last=true --vary batch.drop_last=false", "batch.drop_last is varied twice"),
        ("--vary sparsity=null --vary sparsity.density=0.1", "sparsity.density is varied twice"),
        ("--vary seed=0,1 --seed 2", "seed is both varied and set"),
        ("--vary batch.size=1,2 --batch '{size: 3}'", "batch.size is both varied and set"),
        ("--vary out=a,b", "out cannot be varied"),
        ("--vary sparsity.density=0.1,90", "sparsity.density is 90"),
        ("--vary optimiser.lr=1,2", "did you mean optimizer.lr"),
        ("--vary seed=0 --out task.yaml", "needs a folder"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(line, message):
    assert message in command(line, status=2).stderr
    assert os.listdir() == ["task.yaml"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"seed": []}, "has no values"),
        ({"seed": "01"}, "give a list"),
        ({"seed": range(10**30)}, "more than 1,000 runs"),
        ({"seed": range(40), "batch.size": range(1, 40)}, "more than 1,000 runs"),
    ],
)
def test_bad_lists_are_refused(vary, message):
    with pytest.raises(regrow.InputError, match=message):
        sweep(vary)


def test_a_run_of_a_sweep_has_the_weights_of_the_same_run_alone():
    settings = {"train.steps": 4, "sparsity.every": 2, "model.hidden": [8], "compute.threads": 1}
    (_, result) = regrow.sweep("digits-rigl", {"sparsity": [None, {"density": 0.3}]}, settings)["results"]
    alone = regrow.train("digits-rigl", settings | {"sparsity.density": 0.3})
    assert result["settings"] == {"sparsity": {"density": 0.3}}
    assert result["runs"][0]["weights_sha256"] == alone["weights_sha256"]


def test_runs_of_other_settings_are_not_mixed_in():
    sweep({"seed": [0]}, {"out": "grid", "optimizer.lr": 0.1})
    with pytest.raises(regrow.InputError, match=r"optimizer\.lr: .* against 0\.25"):
        sweep({"seed": [1, 0]}, {"out": "grid", "optimizer.lr": 0.25})
    assert not Path("grid/seed=1").exists()


def test_each_checkpoint_gets_a_run_until_a_stop_signal():
    regrow.train({"task": make}, SHORT | {"checkpoint.every": 1, "out": "first"})
    steps = Steps(signal_at=2)
    with pytest.raises(regrow.Interrupted, match="SIGTERM"):
        regrow.train({"task": make}, SHORT, each="first", callbacks=steps)
    assert len(regrow.train({"task": make}, SHORT, each="first", callbacks=steps)["runs"]) == 2
    assert steps.seen == [1, 2, 1, 2]


@pytest.mark.slow
def test_a_function_is_swept_on_several_processes():
    settings = {"batch.size": 4, "batch.micro": 2, "optimizer.lr": 0.25}
    results = sweep({"layout.replicas": [1, 2]}, settings, callbacks=Steps)["results"]
    assert [each["val"]["loss"]["mean"] for each in results] == [1 / 16, 1 / 16]


@pytest.mark.slow
def test_under_a_launcher_all_go_on_past_a_run_that_fails_in_one_process():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = f"""sweep task.yaml {FLAGS} --vary 'model.args.fail="1",never,"0",none' --optimizer.lr 0.25 --json"""
    environ = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    words = [sys.executable, "-m", "regrow", *shlex.split(line)]
    ranks = [subprocess.Popen(words, env=environ | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    try:
        first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert ([rank.returncode for rank in ranks], second) == ([1, 1], b"")
    assert [[run["val"]["loss"] for run in each["runs"]] for each in json.loads(first)["results"]] == [[], [1 / 16]] * 2


def test_a_callback_starts_each_checkpoints_run_from_the_same_state():
    regrow.train({"task": make}, SHORT | {"checkpoint.every": 1, "out": "first"})
    runs = regrow.train({"task": make}, SHORT, each="first", callbacks=Counting())["runs"]
    assert [run["step"] for run in runs] == [1, 1]
