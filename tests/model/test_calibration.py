"""Wanda and SparseGPT as a run's first cut."""

import copy
from functools import partial

import language_cases
import pretrain_cases
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import QUIET, TAGGING, on_processes, train, weights_of

import regrow
from regrow.model.sparsifying import calibration_of
from regrow.sparse.pruning import calibration

STILL = {"train.steps": 1, "optimizer": {"name": "sgd", "lr": 1e-30}, "sparsity.method": "static"}
CALIBRATED = {"sparsity.init": "sparsegpt", "sparsity.calibration": 9}


def regression(config=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    return regrow.Task(
        model, TensorDataset(torch.randn(20, 6) @ torch.randn(6, 6), torch.randn(20, 2)), loss=F.mse_loss
    )


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_a_run_starts_from_what_sparsify_gives_on_its_samples(tmp_path, method):
    train(regression, tmp_path, STILL | {"sparsity.density": 0.5, "sparsity.init": method, "batch.size": 4})
    task = regression()
    regrow.sparsify(task.model, 0.5, init=method, calibration=[task.train.tensors[0]])
    regrow.densify(task.model)
    torch.testing.assert_close(weights_of(tmp_path), dict(task.model.state_dict()), rtol=1e-3, atol=1e-4)


def test_the_samples_follow_from_the_seed():
    first, again, other = (torch.cat(calibration_of(regression(), 7, seed).batches) for seed in (1, 1, 2))
    assert len(first.unique(dim=0)) == 7
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_cut_has_the_same_bits_for_any_micro_batch(tmp_path):
    settings = STILL | CALIBRATED | {"sparsity.density": 0.5, "batch.size": 6}
    results = [train(regression, tmp_path / str(micro), settings | {"batch.micro": micro}) for micro in (1, 6)]
    assert results[0]["weights_sha256"] == results[1]["weights_sha256"]


def test_neither_a_resume_nor_a_plan_calibrates(tmp_path, monkeypatch):
    whole = train(TAGGING, tmp_path / "whole", CALIBRATED)
    train(TAGGING, tmp_path / "broken", CALIBRATED, stop_at=3)
    monkeypatch.delattr(calibration, "prune_layer")
    assert train(TAGGING, tmp_path / "broken", CALIBRATED)["weights_sha256"] == whole["weights_sha256"]
    planned = regrow.plan(TAGGING, QUIET | CALIBRATED | {"out": str(tmp_path / "planned")})
    assert sum(stage["parameters"] for stage in planned["split"]["stages"]) == whole["nonzeros"]


@pytest.mark.slow
def test_replicas_and_stages_give_the_same_bits(tmp_path):
    layouts = {"replicas": {"layout.replicas": 2}, "stages": {"layout.stages": 2}}
    calls = {name: partial(train, TAGGING, tmp_path / name, CALIBRATED | layout) for name, layout in layouts.items()}
    alone = train(TAGGING, tmp_path / "alone", CALIBRATED)["weights_sha256"]
    assert [result["weights_sha256"] for result in on_processes(2, calls).values()] == [alone, alone]


def test_bert_in_blocks_is_cut_as_the_whole_model_is(tmp_path):
    task = pretrain_cases.tiny_task(pretrain_cases.write_corpus(tmp_path))
    samples, whole = calibration_of(task, 6, seed=0), copy.deepcopy(task.model.bert)
    keywords = [{key: batch[key] for key in batch if key not in ("masked", "starts")} for batch in samples.batches]
    regrow.sparsify(whole, layers={"encoder.*": 0.5}, init="wanda", calibration=keywords)
    regrow.sparsify(task.model, layers={"bert.encoder.*": 0.5}, init="wanda", calibration=samples)
    torch.testing.assert_close(task.model.bert.state_dict(), whole.state_dict())


def test_a_language_model_is_built_with_weights_to_cut(tmp_path):
    (tmp_path / "text.txt").write_text(language_cases.prose(), encoding="utf-8")
    recipe, settings = language_cases.tiny_recipe(tmp_path / "text.txt"), STILL | {"sparsity.density": 0.5}
    cuts = [train(recipe, tmp_path / init, settings | {"sparsity.init": init}) for init in ("magnitude", "wanda")]
    assert cuts[0]["nonzeros"] == cuts[1]["nonzeros"]
    assert cuts[0]["weights_sha256"] != cuts[1]["weights_sha256"]
