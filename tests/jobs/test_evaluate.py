"""Validation during a run, after it, and over the checkpoints of many."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from image_files import write_classes
from squad_cases import model_folder, records, tiny_model, tiny_recipe, write_lines
from torch.utils.data import TensorDataset
from training_cases import QUIET, lines_of, train, weights_of

import regrow
from regrow.cli.main import main

# The weight falls by 1 a step, from 0, and the validation data wants it at -3: the losses are 4, 1, 0, 1, 4, 9.
TASK = """
import training_cases, regrow, torch, torch.nn.functional as F
from regrow.runs.checkpoint import read_checkpoint

made = []

def make(config):
    model = training_cases.Scale(0.0)
    if config.model.pretrained:
        model.load_state_dict(read_checkpoint(config.model.pretrained).model)
    made.append(model)
    data = [torch.utils.data.TensorDataset(torch.ones(2), torch.full((2,), y)) for y in (0.0, -3.0)]
    return regrow.Task(model, *data, lambda output, y: F.mse_loss(output, y) if y.any() else output.mean())
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "falling.py").write_text(TASK)
    return {
        "task": f"{tmp_path}/falling.py:make",
        "batch": {"size": 1},
        "train": {"epochs": 3},
        "optimizer": {"lr": 1},
        "checkpoint": {"every": 1, "keep": None},
    }


def made_by(recipe):
    from regrow.tasks.importing import import_named

    return import_named(recipe["task"].replace(":make", ":made"))


def saved_in(run):
    return [int(path.name[5:]) for path in sorted((run / "checkpoints").iterdir())]


def test_a_run_stops_at_its_target_and_stays_finished(recipe, tmp_path):
    settings = {"eval": {"every": 1, "target": 1.0, "stop": True}, "checkpoint.every": None}
    result = train(recipe, tmp_path / "run", settings)
    assert (result["step"], result["finished"], result["val"]["loss"]) == (2, True, 1)
    assert (result["sweep"]["first_at_target"]["step"], result["sweep"]["score"]) == (2, 1)
    assert result["time_to_train"] > result["seconds"] > 0
    (tmp_path / "run/result.json").unlink()
    assert train(recipe, tmp_path / "run", settings)["weights_sha256"] == result["weights_sha256"]


def test_logging_evaluation_and_saving_may_start_late(recipe, tmp_path):
    late = {"every": "1 epoch", "start": "1.5 epochs"}
    train(recipe, tmp_path / "run", {"log": late, "eval": late, "checkpoint": late})
    assert saved_in(tmp_path / "run") == [3, 5, 6]
    for kind in ("train", "val"):
        assert [line["step"] for line in lines_of(tmp_path / "run", kind)] == [3, 5, 6]


@pytest.mark.parametrize(("keep", "left"), [("best", [3]), (2, [3, 5, 6]), (None, [1, 2, 3, 4, 5, 6])])
def test_every_checkpoint_is_scored_afterwards_before_any_is_removed(recipe, tmp_path, keep, left):
    result = train(recipe, tmp_path / "run", {"eval.checkpoints": keep != "best", "checkpoint.keep": keep})
    assert [each["val"]["loss"] for each in result["checkpoints"]] == [4, 1, 0, 1, 4, 9]
    assert result["sweep"]["best"]["step"] == 3
    assert saved_in(tmp_path / "run") == left
    assert made_by(recipe)[-1].weight == -6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval.stop": True, "eval.every": 1}, "needs eval.target"),
        ({"eval.enabled": False, "checkpoint.keep": "best"}, "best needs eval.enabled"),
    ],
)
def test_settings_that_need_scores_are_refused_without_them(recipe, tmp_path, settings, message):
    with pytest.raises(regrow.InputError, match=message):
        train(recipe, tmp_path / "run", settings)


def test_mlperf_events_parse_with_mlperfs_own_reader(recipe, tmp_path):
    parser = pytest.importorskip("mlperf_logging.compliance_checker.mlp_parser.ruleset_410")
    train(recipe, tmp_path / "run", {"log.mlperf": True, "eval": {"every": "1 epoch", "target": 1, "stop": True}})
    events, faults = parser.parse_file(tmp_path / "run/mlperf.log")
    assert not faults
    keys = ["run_start", "epoch_start", "epoch_stop", "eval_start", "eval_accuracy", "eval_stop", "run_stop"]
    assert [event.key for event in events][-7:] == keys
    values = {event.key: event.value for event in events}
    assert (values["global_batch_size"]["value"], values["eval_accuracy"]["value"]) == (1, 1)
    assert values["run_stop"]["metadata"]["status"] == "success"


def test_a_sweep_builds_the_model_once_and_goes_on_past_a_damaged_checkpoint(recipe, tmp_path):
    train(recipe, tmp_path / "run")
    (tmp_path / "run/checkpoints/step-00000003/model.safetensors").write_bytes(b"")
    before = len(made_by(recipe))
    sweep = regrow.evaluate(tmp_path / "run", QUIET | {"eval.target": 4}, trust_code=True)
    assert len(made_by(recipe)) == before + 1
    assert [(each["epoch"], each["val"]["loss"]) for each in sweep["results"]] == [
        (0.5, 4),
        (1, 1),
        (2, 1),
        (2.5, 4),
        (3, 9),
    ]
    assert (sweep["best"]["step"], sweep["first_at_target"]["step"]) == (2, 1)
    assert [each["checkpoint"][-1] for each in sweep["damaged"]] == ["3"]
    with pytest.raises(regrow.InputError, match="damaged"):
        regrow.evaluate(sweep["damaged"][0]["checkpoint"], trust_code=True)

    table = CliRunner().invoke(main, ["eval", str(tmp_path / "run"), "--csv", "--trust-code", "--eval.target", "4"])
    notes = [row.rpartition(",")[2] for row in table.stdout.splitlines()]
    assert notes == ["note", "first at target", "best", "", "", "", "damaged"]


def test_each_checkpoint_gets_a_fresh_run_and_a_pool_scores_them_all_into_one_file(recipe, tmp_path):
    train(recipe, tmp_path / "sources/a", {"train.steps": 2})
    train(recipe, tmp_path / "sources/b", {"train.steps": 2, "optimizer.lr": 3})
    (tmp_path / "sources/b/checkpoints/step-00000001/state.json").unlink()
    settings = {"train.steps": 2, "optimizer.momentum": 0.5, "checkpoint.keep": 1}
    assert not train(recipe, tmp_path / "tuned", settings, each=tmp_path / "sources", stop_at=1)["finished"]
    shutil.rmtree(tmp_path / "tuned/b")
    result = train(recipe, tmp_path / "tuned", settings, each=tmp_path / "sources")
    assert (result["finished"], len(result["damaged"])) == (True, 1)
    assert [weights_of(run["out"])["weight"] for run in result["runs"]] == [-1 - 2.5, -2 - 2.5, -6 - 2.5]

    pooled = regrow.evaluate(tmp_path / "tuned", QUIET, pool=2, to=tmp_path / "scores.json", trust_code=True)
    assert [each["val"]["loss"] for each in pooled["results"]] == [0.5**2, 1.5**2, 5.5**2]
    assert json.loads((tmp_path / "scores.json").read_text()) == pooled


def test_a_wrong_destination_is_refused_before_any_scoring(recipe, tmp_path):
    train(recipe, tmp_path / "run", {"train.steps": 1})
    before = len(made_by(recipe))
    for to, reason in {"run/result.json": "run's own files", "run": "ordinary file", "new/a.json": "no folder"}.items():
        with pytest.raises(regrow.InputError, match=reason):
            regrow.evaluate(tmp_path / "run", QUIET, to=tmp_path / to, trust_code=True)
    assert len(made_by(recipe)) == before


def test_the_scores_never_replace_the_data(recipe, tmp_path):
    (data := tmp_path / "dev.json").write_text("mine")
    recipe["data"] = {"val_path": str(data)}
    for source in (recipe, train(recipe, tmp_path / "run", {"train.steps": 1})["out"]):
        with pytest.raises(regrow.InputError, match="not a file that regrow wrote"):
            regrow.evaluate(source, QUIET, to=data, trust_code=True)
    assert data.read_text() == "mine"


def test_a_recipe_is_scored_as_it_is_made_even_with_nothing_to_train_on(tmp_path):
    def make(_):
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(1, eps=1e-12), torch.nn.Dropout(0.9))
        return regrow.Task(model, None, TensorDataset(torch.tensor([[2.0]]), torch.zeros(1, 1)), F.mse_loss)

    assert regrow.evaluate({"task": make}, QUIET)["results"][0]["val"] == {"count": 1, "loss": 4}
    with pytest.raises(regrow.InputError, match="nothing to train on"):
        train(make, tmp_path)
    with pytest.raises(regrow.InputError, match="no trained weights"):
        regrow.evaluate("digits-rigl")


def test_scoring_a_new_head_for_other_classes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    pets, others = (write_classes(tmp_path / name, {"dog": 5, name: 5}) for name in ("cat", "elk"))
    run = train({"task": "image", "model.name": "resnet8", "data.path": pets}, tmp_path / "run", stop_at=0)["out"]
    recipe = {"task": "image", "model.pretrained": run}
    assert regrow.evaluate(recipe | {"data.path": pets}, QUIET)["results"]
    with pytest.raises(regrow.InputError, match="has no weights for fc"):
        regrow.evaluate(recipe | {"data.path": others}, QUIET)


def test_scoring_a_head_that_the_pretrained_model_lacks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    model, tokenizer = tiny_model()
    for part in (model.bert, tokenizer):
        part.save_pretrained(tmp_path / "encoder")
    questions = write_lines(tmp_path / "q.jsonl", records())
    assert regrow.evaluate(tiny_recipe(model_folder(tmp_path / "whole"), questions))["results"]
    with pytest.raises(regrow.InputError, match="has no weights for qa_outputs"):
        regrow.evaluate(tiny_recipe(tmp_path / "encoder", questions))


def test_the_input_pipeline_runs_alone_and_writes_nothing(tmp_path):
    read = []

    class Counted(list):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    task = regrow.Task(torch.nn.Module(), Counted([(0.0, 0.0)] * 10))
    result = train(lambda _: task, tmp_path / "run", {"batch.size": 4, "train.epochs": 5}, data_only=True)
    assert (result["steps"], result["samples"], result["samples_per_second"]) == (3, 10, 10 / result["seconds"])
    assert set(read) == set(range(10))
    assert not (tmp_path / "run").exists()


def test_a_metric_that_is_never_scored_is_refused_before_the_first_step(recipe, tmp_path):
    with pytest.raises(regrow.InputError, match=r"eval\.metric is 'los'.*did you mean 'loss'"):
        train(recipe, tmp_path / "run", {"eval.metric": "los"})
    assert not (tmp_path / "run/metrics.jsonl").exists()
