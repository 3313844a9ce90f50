"""Trackers and the profile, through whole runs."""

import json
import shutil
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from tracker_records import board_of, histograms_of, scalars_of, wandb_records, wandb_values
from training_cases import TAGGING, Scale, line, lines_of, on_processes, tagging, train, weights_of

import regrow
from regrow.runs.checkpoint import read_checkpoint
from regrow.runs.trackers.board import Board
from regrow.training import histograms

BOARD = {"log.trackers": "tensorboard"}
WATCHED = BOARD | {"log.histograms": 3, "log.activations": ["embed", "second"], "log.bins": 8}


def decoding(config):
    return replace(tagging(config), decode=lambda *_: {"prediction": "<b>cat", "target": "dog"})


def table_of(run, first_step=0):
    """The milliseconds of each phase, by rank."""
    rows = (run / "profile" / f"step-{first_step:08}" / "table.txt").read_text().splitlines()[2:]
    return {name: [float(cell) for cell in cells[::2]] for name, *cells in map(str.split, rows)}


def lose_the_last_checkpoint(run):
    """As if the run had been killed just before it saved."""
    shutil.rmtree(max((run / "checkpoints").iterdir()))


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    run = tmp_path_factory.mktemp("watched")
    return run, train(TAGGING | {"task": decoding}, run, WATCHED | {"log.samples": True, "log.profile": True})


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "home"))
    yield
    import wandb

    wandb.teardown()


def test_watching_changes_no_weight(watched, tmp_path):
    assert train(TAGGING, tmp_path)["weights_sha256"] == watched[1]["weights_sha256"]


def test_tensorboard_gets_every_number_of_the_metrics_and_the_samples(watched):
    run, board = watched[0], board_of(watched[0])
    scalars = scalars_of(board)
    for tag in ("train/loss", "train/accuracy", "val/loss", "regrowth/moved", "lr", "grad_norm"):
        key, _, inner = tag.partition("/")
        expected = [(each["step"], np.float32(each[key][inner] if inner else each[key])) for each in lines_of(run, key)]
        assert scalars[tag] == expected != []
    text = board.Tensors("sample/text_summary")[0].tensor_proto.string_val[0]
    assert text == b"    target:     'dog'\n    prediction: '<b>cat'"


def test_histograms_come_at_their_interval_and_are_of_the_saved_tensors(watched):
    found, saved = histograms_of(board_of(watched[0])), read_checkpoint(watched[0])
    assert list(found["activations/second"]) == list(found["gradients/embed.weight"]) == [3, 6, 9]
    assert list(found["growth_scores/first.up"]) == [4, 6]  # it regrows at 2, 4, 6 and 8
    assert "activations/first" not in found
    name = "first.up.values"
    for kind, tensor in {"weights": saved.model[name], "exp_avg": saved.optimizer[name]["exp_avg"]}.items():
        assert found[f"{kind}/{name}"][9].bucket == np.histogram(tensor.double().numpy(), 8)[0].tolist()


def test_gradients_are_unscaled_and_unclipped_and_activations_are_the_first_micro_batchs(tmp_path):
    settings = {"batch.size": 16, "batch.micro": 4, "data.shuffle": False, "optimizer.clip_norm": 1}
    watching = BOARD | {"log.histograms": 1, "log.activations": 0, "precision.loss_scale": 8}
    train(line(), tmp_path, settings | watching)
    scalars = scalars_of(board_of(tmp_path))
    assert scalars["gradients/0.weight/mean"] == [(1, 187)]
    assert (scalars["activations/0/mean"], scalars["activations/0/max"]) == ([(1, 2.5)], [(1, 4)])


@pytest.mark.parametrize("most", [600, 150])
def test_growth_scores_are_the_dense_gradients_magnitudes_or_a_sample_of_them(tmp_path, monkeypatch, most):
    monkeypatch.setattr(histograms, "_MOST_SCORES", most)
    generator = torch.Generator().manual_seed(0)
    inputs, target = torch.randn(8, 30, generator=generator), torch.randn(8, 20, generator=generator)

    def task(_):
        return regrow.Task(nn.Sequential(nn.Linear(30, 20, bias=False)), TensorDataset(inputs, target), loss=F.mse_loss)

    settings = BOARD | {"log.histograms": 1, "train.steps": 4, "sparsity.density": 0.2, "sparsity.every": 1}
    train(task, tmp_path, settings, stop_at=0)
    weight = weights_of(tmp_path)["0.weight"].requires_grad_()
    F.mse_loss(inputs @ weight.T, target).backward()
    train(task, tmp_path, settings, stop_at=1)
    found = histograms_of(board_of(tmp_path))["growth_scores/0"][1]
    assert found.num == most
    assert found.sum / most == pytest.approx(weight.grad.abs().mean().item(), rel=1e-5 if most == 600 else 0.2)


def test_a_resumed_run_shows_each_step_once_in_tensorboard(watched, tmp_path):
    train(TAGGING, tmp_path, WATCHED | {"checkpoint.every": 3}, stop_at=6)
    lose_the_last_checkpoint(tmp_path)
    train(TAGGING, tmp_path, WATCHED)
    board, unbroken = board_of(tmp_path), board_of(watched[0])
    assert scalars_of(board)["train/loss"] == scalars_of(unbroken)["train/loss"]
    assert histograms_of(board) == histograms_of(unbroken)


@pytest.mark.usefixtures("offline")
def test_wandb_gets_one_run_with_each_step_once_and_the_sweeps_score(tmp_path):
    run, config = tmp_path / "run", TAGGING | {"task": decoding}
    settings = WATCHED | {"log.trackers": "wandb", "log.samples": True, "eval.target": 0.01, "checkpoint.every": 3}
    train(config, run, settings, stop_at=6)
    lose_the_last_checkpoint(run)
    result = train(config, run, settings)

    first, *later = wandb_records(run, "run")
    assert {each.run_id for each in later} == {first.run_id}
    assert wandb_values(first.config.update)["optimizer"]["lr"] == 0.02
    rows = [wandb_values(history.item) for history in wandb_records(run, "history")]
    assert [(row["_step"], row["train/loss"]) for row in rows] == [
        (each["step"], each["train"]["loss"]) for each in lines_of(run)
    ]
    assert (rows[0]["sample/prediction"], rows[0]["sample/target"]) == ("<b>cat", "dog")
    weight = read_checkpoint(run).model["embed.weight"].double().numpy()
    assert rows[-1]["weights/embed.weight.values"] == np.histogram(weight, 8)[0].tolist()
    summary = wandb_values(item for summary in wandb_records(run, "summary") for item in summary.update)
    assert summary["sweep/score"] == result["sweep"]["score"] > 0


@pytest.mark.parametrize("method", ["__init__", "write", "conclude", "close"])
def test_a_tracker_that_fails_gets_one_warning_and_the_run_finishes(tmp_path, monkeypatch, capsys, method):
    def fail(*_, **__):
        raise OSError("no room")

    monkeypatch.setattr(Board, method, fail)
    assert train(line(), tmp_path, BOARD | {"log.histograms": 1, "train.steps": 3, "optimizer.lr": 0.001})["finished"]
    assert capsys.readouterr().err.count("tensorboard has failed, and the run goes on without it (OSError") == 1


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_is_refused_before_the_task_is_made(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(regrow.InputError, match=rf"pip install 'regrow\[{name}\]'"):
        train(lambda _: pytest.fail("the task was made"), tmp_path, {"log.trackers": name})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"log.histograms": 5}, "give log.trackers"),
        (BOARD | {"log.activations": "embed"}, "needs log.histograms"),
        (WATCHED | {"log.activations": "embd"}, "did you mean 'embed'"),
        ({"log.trackers": "tensorbord"}, "tensorboard"),
    ],
)
def test_settings_that_would_show_nothing_are_refused(tmp_path, settings, message):
    with pytest.raises(regrow.InputError, match=message):
        train(TAGGING, tmp_path, settings)


def test_the_trace_has_five_steps_with_their_phases_and_operators(watched):
    trace = json.loads((watched[0] / "profile" / "step-00000000" / "rank-0.json").read_text())
    names = [event["name"] for event in trace["traceEvents"] if "name" in event]
    assert (names.count("step"), names.count("regrowth")) == (5, 3)
    assert {"data", "forward", "backward", "update", "aten::embedding"} <= set(names)


def test_the_table_puts_time_where_it_was_spent(tmp_path, monkeypatch, capsys):
    now = [0.0]

    def spend(milliseconds, value):
        now[0] += milliseconds / 1000
        return value

    class Slow(Scale):
        def forward(self, x):
            output = spend(20, super().forward(x))
            output.register_hook(partial(spend, 40))
            return output

    def task(_):
        batch = torch.ones(2), torch.ones(2)
        return regrow.Task(Slow(), [0, 1], loss=F.mse_loss, collate=lambda _: spend(10, batch))

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    train(task, tmp_path, {"log.profile": True, "log.level": "info", "train.steps": 8})
    spent = {phase: times for phase, times in table_of(tmp_path).items() if any(times)}
    assert spent == {"data": [10], "forward": [20], "backward": [40], "step": [70]}
    assert "Milliseconds a step, over 2 steps:" in capsys.readouterr().err


@pytest.mark.slow
def test_every_layout_shows_the_same_histograms_and_a_trace_for_each_process(watched, tmp_path):
    layouts = {
        "replicas": {"layout.replicas": 2},
        "shards": {"layout.replicas": 2, "layout.shard_optimizer": True},
        "stages": {"layout.stages": 2, "layout.recompute": True},
    }
    settings = WATCHED | {"log.profile": True}
    results = on_processes(
        2, {name: partial(train, TAGGING, tmp_path / name, settings | layouts[name]) for name in layouts}
    )
    for name in layouts:
        run = tmp_path / name
        assert results[name]["weights_sha256"] == watched[1]["weights_sha256"]
        assert len(list((run / "tensorboard").iterdir())) == 1
        assert histograms_of(board_of(run)) == histograms_of(board_of(watched[0]))
        assert sorted(path.name for path in run.glob("profile/*/*.json")) == ["rank-0.json", "rank-1.json"]
        assert [time > 0 for phase in ("communication", "idle") for time in table_of(run)[phase]] == [True] * 4
