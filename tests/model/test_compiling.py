import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import TAGGING, Scale, on_processes, train, weights_of

import regrow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_layers_break_no_graph_and_follow_their_patterns(block):
    torch.manual_seed(0)
    conv = regrow.SparseConv2d(4, 8, 3, padding=1, density=0.5, block=block)
    original = nn.Sequential(conv, nn.ReLU(), nn.Flatten(), regrow.SparseLinear(72, 5, density=0.3, block=block))
    model, x = copy.deepcopy(original), torch.randn(2, 4, 3, 3, requires_grad=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        model[0].reset_parameters()
        model[3].reset_parameters()
        with torch.compiler.set_stance(stance):
            outputs = compiled(x), model(x)
        ours, eager = ((y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])) for y in outputs)
        torch.testing.assert_close(ours, eager, rtol=0, atol=0)


def test_compile_only_needs_something_to_compile(tmp_path):
    with pytest.raises(regrow.InputError, match=r"--compute\.compile true"):
        train(TAGGING, tmp_path, compile_only=True)


def test_a_graph_break_is_refused_while_the_bits_are_promised(tmp_path):
    class Branching(Scale):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else -x

    def task(config):
        return regrow.Task(Branching(), TensorDataset(torch.ones(2), torch.ones(2)), loss=nn.functional.mse_loss)

    with pytest.raises(regrow.InputError, match=r"one graph.*[Dd]ata-dependent.*compute.exact: false"):
        train(task, tmp_path / "run", {"compute.compile": True, "layout.compile_cache": str(tmp_path / "cache")})


DIGITS = {"base": "digits-rigl", "model": {"hidden": [32, 32], "dropout": 0.1}, "train": {"steps": 7}}
DIGITS |= {"sparsity": {"every": 3}, "eval": {"enabled": False}}


@pytest.mark.slow
def test_compiled_blocks_fill_a_cache_and_give_the_same_bits_on_every_layout(tmp_path):
    settings = {"compute.compile": True, "layout.compile_cache": str(tmp_path / "cache")}
    filled = train(DIGITS, tmp_path / "none", settings, compile_only=True)
    assert filled["cache"] == str(tmp_path / "cache")
    assert any((tmp_path / "cache").rglob("*.so"))
    assert not (tmp_path / "none").exists()

    alone = train(DIGITS, tmp_path / "alone", settings)
    layouts = {"replicas": {"layout.recompute": True}, "stages": {"layout.stages": 2}}
    calls = {name: partial(train, DIGITS, tmp_path / name, settings | layout) for name, layout in layouts.items()}
    assert {result["weights_sha256"] for result in on_processes(2, calls).values()} == {alone["weights_sha256"]}


@pytest.mark.slow
def test_compiled_blocks_agree_with_uncompiled_ones_batch_norm_included(tmp_path):
    def task(config):
        block = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 3))
        data = TensorDataset(torch.randn(16, 6), torch.randint(3, (16,)))
        return regrow.Task(nn.Sequential(block), data, data, nn.functional.cross_entropy)

    settings = {"batch.size": 8, "batch.micro": 4, "train.steps": 4, "optimizer.lr": 0.1, "sparsity.density": 0.5}
    settings |= {"sparsity.every": 2, "layout.compile_cache": str(tmp_path / "cache")}
    train(task, tmp_path / "plain", settings)
    result = train(task, tmp_path / "compiled", settings | {"compute.compile": True})
    assert 0 < result["time_to_train"] < result["seconds"]  # the steps' own times hold the compilation
    torch.testing.assert_close(weights_of(tmp_path / "compiled"), weights_of(tmp_path / "plain"))
    train(task, tmp_path / "recomputed", settings | {"compute.compile": True, "layout.recompute": True})
    torch.testing.assert_close(weights_of(tmp_path / "recomputed"), weights_of(tmp_path / "compiled"), rtol=0, atol=0)
