"""Sparse convolutions through the engine."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import regrow
from regrow.runs.checkpoint import read_checkpoint

RECIPE = {
    "task": f"{__file__}:make",
    "batch": {"size": 12, "micro": 4},
    "train": {"steps": 7},
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
    "sparsity": {"density": 0.3, "block": 4, "distribution": "erk", "every": 2, "exclude": ["3"]},
    "compute": {"threads": 1},
    "log": {"progress": False},
}


def network():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 18, 3, padding=1), nn.BatchNorm2d(18), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Conv2d(18, 24, (3, 2), stride=2, bias=False), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Conv2d(24, 24, 3, padding="same"), nn.Conv2d(24, 24, 3, groups=24), nn.Flatten()),
        nn.Linear(48, 5),
    )


def images():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(30, 3, 8, 8, generator=generator), torch.randint(5, (30,), generator=generator))


def make(config):
    return regrow.Task(network(), images(), images(), F.cross_entropy)


def train(out, overrides=(), **options):
    regrow.train(RECIPE, {"out": out, **dict(overrides)}, **options)
    return read_checkpoint(out).model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("run"))
    return out


def test_every_pattern_moves_and_a_resumed_run_ends_on_the_same_bits(run, tmp_path, capfd):
    early = train(tmp_path, stop_at=3)
    assert "1.0 SparseConv2d 24 x 18 x 3 x 2" in " ".join(capfd.readouterr().err.split())
    final = train(tmp_path)
    assert not any(torch.equal(early[f"{block}.0.positions"], final[f"{block}.0.positions"]) for block in (1, 2))
    torch.testing.assert_close(final, read_checkpoint(run).model, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"replicas": 2}, {"stages": 2}, {"replicas": 2, "shard_optimizer": True, "recompute": True}], ids=str
)
def test_every_layout_ends_on_the_same_bits(layout, run, tmp_path):
    final = train(tmp_path, {f"layout.{key}": value for key, value in layout.items()})
    torch.testing.assert_close(final, read_checkpoint(run).model, rtol=0, atol=0)


def test_the_export_loads_strictly_and_scores_as_the_run_did(run, tmp_path):
    (plain := network().eval()).load_state_dict(load_file(regrow.export(run, tmp_path)))
    inputs, labels = images().tensors
    loss = json.loads((run / "result.json").read_text())["val"]["loss"]
    assert F.cross_entropy(plain(inputs), labels).item() == pytest.approx(loss, rel=1e-5)
    assert 0 < plain[2][0].weight.count_nonzero() < 0.3 * 24 * 24 * 9
