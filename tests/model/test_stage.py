import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import train

import regrow
from regrow.model.blocks import blocks_of
from regrow.model.stage import blocks_sharing_a_graph, is_matrix


def joined(*modules, recomputed=()):
    return blocks_sharing_a_graph(blocks_of(regrow.Task(nn.Sequential(*modules), None)), recomputed)


def linear():
    return nn.Linear(4, 4)


def test_only_plain_layers_are_joined():
    hooked, tied = nn.ReLU(), linear()
    hooked.register_full_backward_hook(lambda *_: None)
    assert joined(linear(), nn.ReLU(), linear(), nn.Tanh()) == {1, 2}
    assert joined(linear(), nn.ReLU(), linear(), recomputed={0}) == {2}
    assert joined(tied, nn.ReLU(), tied) == set()
    for other in (nn.ReLU(inplace=True), nn.Dropout(), hooked):
        assert joined(linear(), other, linear()) == set()


def mlp(shape):
    def make(_):
        functions = nn.ReLU(), nn.LeakyReLU(), nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Sigmoid()
        widths = 37, 70, 1, 33, 129, 9, 18
        model = nn.Sequential()
        for before, after, function in zip(widths, widths[1:], functions, strict=False):
            model.extend([nn.Linear(before, after), function])
        model.append(nn.Linear(18, 5))
        data = TensorDataset(torch.randn(*shape, 37), torch.randn(*shape, 5))
        return regrow.Task(model, data, loss=lambda output, target: F.mse_loss(output.mT, target.mT.contiguous()))

    return make


@pytest.mark.parametrize(("shape", "mode"), [((40,), "fp32"), ((40,), "bf16-mixed"), ((40, 3), "fp32")])
def test_the_bits_are_those_of_a_stage_for_every_block(tmp_path, shape, mode):
    settings = {"batch.size": 20, "batch.micro": 19, "train.steps": 3, "optimizer.lr": 0.5, "precision.mode": mode}
    cut = {"layout.stages": 13, "layout.placement": [0] * 13}
    whole, apart = train(mlp(shape), tmp_path / "whole", settings), train(mlp(shape), tmp_path / "cut", settings | cut)
    assert whole["weights_sha256"] == apart["weights_sha256"]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_matrix_keeps_its_boundary():
    assert is_matrix(torch.eye(2))
    assert not is_matrix(torch.eye(2).to_sparse())
    assert not is_matrix(torch.eye(2).to_sparse_csr())
