"""A run stored in format 1, which every later version must open, score, export and resume. Never make it again.

Version 0.1.0 made it with the command below, and gave the scores here. Other processors round otherwise.

    regrow train digits-rigl --out format-1 --stop-at 25 --model.hidden [12] --train.steps 60 --optimizer.name adamw \
        --optimizer.lr 0.02 --sparsity.density 0.25 --sparsity.every 10 --compute.threads 1
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from run_cases import saved
from safetensors.torch import load_file
from sklearn.datasets import load_digits

import regrow


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).parent / "data/format-1", tmp_path / "run")


def test_it_scores_as_it_did(run):
    [result] = regrow.evaluate(run)["results"]
    assert (result["step"], result["val"]["count"]) == (25, 355)
    assert result["val"]["loss"] == pytest.approx(0.9722663, rel=1e-5)


def test_its_export_and_its_module_are_what_the_format_says(run, tmp_path):
    weights = load_file(saved(run, 25) / "model.safetensors")
    positions, values = weights.pop("hidden1.linear.positions"), weights.pop("hidden1.linear.values")
    weights["hidden1.linear.weight"] = torch.zeros(12, 64).put(positions.long(), values)
    torch.testing.assert_close(load_file(regrow.export(run, tmp_path)), weights, rtol=0, atol=0)

    stored = json.loads((saved(run, 25) / "files/pixels.json").read_text())
    pixels = torch.tensor(load_digits().data[:20], dtype=torch.float32)
    x = (pixels - stored["mean"][0]) / stored["std"][0]
    x = F.linear(x, weights["hidden1.linear.weight"], weights["hidden1.linear.bias"]).relu()
    logits = F.linear(x, weights["head.linear.weight"], weights["head.linear.bias"])
    torch.testing.assert_close(regrow.load(run)(pixels.view(-1, 1, 8, 8)), logits)


def test_it_resumes_to_where_it_did(run):
    before = (run / "metrics.jsonl").read_text()
    result = regrow.train(run / "config.yaml", {"out": str(run)})
    assert (run / "metrics.jsonl").read_text().startswith(before)  # with their times, so it did not start again
    assert result["step"] == 60
    assert (result["train"]["loss"], result["val"]["loss"]) == pytest.approx((0.5750528, 0.5873874), rel=1e-4)
