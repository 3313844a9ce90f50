"""Hooks, subclasses and state that a user adds to PyTorch's own layers."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import on_processes, train

import regrow

SETTINGS = {"batch.size": 8, "batch.micro": 2, "train.steps": 2, "optimizer.lr": 0.1}


def noisy(tensor):
    return tensor + torch.randn_like(tensor) + np.random.rand()


def noisy_loss(output, target):
    output.register_hook(noisy)
    return F.mse_loss(output, target)


@pytest.mark.parametrize("where", ["weight", "module", "forward", "loss"])
def test_draws_that_are_added_to_plain_layers_do_not_follow_the_layout(tmp_path, where):
    def make(_):
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
        if where == "weight":
            model[0].weight.register_hook(noisy)
        elif where == "module":
            model[1].register_full_backward_hook(lambda _, gradients, __: (noisy(gradients[0]),))
        elif where == "forward":
            model[1].forward = noisy
        loss = noisy_loss if where == "loss" else F.mse_loss
        return regrow.Task(model, TensorDataset(*torch.randn(2, 16, 4)), loss=loss)

    layouts = {"whole": {}, "afab": {"layout.schedule": "afab"}, "cut": {"layout.placement": [0, 0, 0]}}
    layouts["recomputed"] = {"layout.recompute": True}
    results = [train(make, tmp_path / name, SETTINGS | layout) for name, layout in layouts.items()]
    assert len({result["weights_sha256"] for result in results}) == 1


class FrozenNorm(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training=False)


def test_a_batch_norm_that_reads_its_running_statistics_finds_and_keeps_them(tmp_path):
    norm, (x, y) = FrozenNorm(4), torch.randn(2, 8, 4)
    norm.running_mean.normal_()
    norm.running_var.uniform_(1, 2)
    plain = copy.deepcopy(norm)
    F.mse_loss(plain(x), y).backward()
    train(lambda _: regrow.Task(norm, TensorDataset(x, y), loss=F.mse_loss), tmp_path, SETTINGS | {"train.steps": 1})
    torch.testing.assert_close(norm.weight, plain.weight - 0.1 * plain.weight.grad)
    assert norm.running_mean.equal(plain.running_mean)
    assert norm.running_var.equal(plain.running_var)


@pytest.mark.slow
def test_sync_batch_norm_is_refused_only_among_several_processes(tmp_path):
    def make(_):
        return regrow.Task(nn.Sequential(nn.SyncBatchNorm(4)), TensorDataset(*torch.randn(2, 8, 4)), loss=F.mse_loss)

    assert train(make, tmp_path / "one", SETTINGS)["finished"]
    outcome = on_processes(2, {"two": lambda: train(make, tmp_path / "two", SETTINGS)})["two"]
    assert isinstance(outcome, regrow.InputError)
    assert "'0' is a SyncBatchNorm" in str(outcome)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_in_one_of_pytorchs_sparse_layouts_is_refused_by_name(tmp_path, persistent):
    model = nn.Linear(4, 4)
    model.register_buffer("edges", torch.eye(4).to_sparse(), persistent=persistent)
    with pytest.raises(regrow.InputError, match=r"edges is a torch\.sparse_coo"):
        train(lambda _: regrow.Task(model, TensorDataset(*torch.randn(2, 8, 4)), loss=F.mse_loss), tmp_path)
