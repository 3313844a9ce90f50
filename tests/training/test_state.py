"""The moving average of the weights, and the files that a task's checkpoints carry."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset
from training_cases import QUIET, TAGGING, Scale, train

import regrow
from regrow.runs.checkpoint import read_checkpoint

X, Y = torch.linspace(-2, 2, 96).view(16, 6).sin(), torch.linspace(0, 9, 32).view(16, 2).cos()
AVERAGED = {"train.ema": 0.8, "train.steps": 7, "optimizer.lr": 0.1, "batch.size": 8}


def small(config):
    model = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Tanh(), nn.Linear(10, 2))
    return regrow.Task(model, TensorDataset(X, Y), TensorDataset(X, Y), F.mse_loss)


class Following(regrow.Callback):
    """PyTorch's average of the dense weights, in which a connection is 0 whenever it is absent."""

    def on_start(self, event):
        self.dense = small(None).model
        self.average = AveragedModel(self.dense, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)

    def on_step(self, event):
        sparse = {name: layer for name, layer in event.model.named_modules() if isinstance(layer, regrow.SparseLinear)}
        weights = {f"{name}.weight": layer.dense_weight() for name, layer in sparse.items()}
        self.dense.load_state_dict(event.model.state_dict() | weights, strict=False)
        self.average.update_parameters(self.dense)
        for name, layer in sparse.items():
            self.average.module.get_submodule(name).weight.data *= layer.mask()


@pytest.mark.parametrize("sparsity", [None, {"density": 0.5, "every": 2, "ratio": 0.5}])
def test_the_average_is_pytorchs_and_is_what_is_scored_loaded_and_exported(tmp_path, sparsity):
    run, following = tmp_path / "run", Following()
    result = train(small, run, AVERAGED | {"sparsity": sparsity}, callbacks=[following])
    expected = following.average.module.eval()
    exported = load_file(regrow.export(run, tmp_path / "model.safetensors"))
    for name, tensor in expected.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(exported[name], tensor)
    assert result["val"]["loss"] == pytest.approx(F.mse_loss(expected(X), Y).item(), rel=1e-5)
    assert (
        regrow.evaluate(run, QUIET | {"task": f"{__file__}:small"}, trust_code=True)["results"][-1]["val"]
        == result["val"]
    )


def test_the_average_changes_nothing_in_training_and_survives_resumes(tmp_path):
    plain, whole = train(TAGGING, tmp_path / "plain"), train(TAGGING, tmp_path / "whole", {"train.ema": 0.5})
    assert whole["ema_sha256"] != whole["weights_sha256"] == plain["weights_sha256"]
    for stop_at in (0, 1, 4, None):
        resumed = train(TAGGING, tmp_path / "resumed", {"train.ema": 0.5}, stop_at=stop_at)
    assert (resumed["ema_sha256"], resumed["val"]) == (whole["ema_sha256"], whole["val"])


def test_the_average_of_16_bit_weights_keeps_what_they_would_round_away(tmp_path):
    train(small, tmp_path, AVERAGED | {"precision.mode": "bf16", "train.ema": 0.999})
    average = read_checkpoint(tmp_path).ema["0.weight"]
    assert not average.equal(average.bfloat16().float())


def test_a_users_task_gets_its_files_back_on_a_resume(tmp_path):
    given = []

    def make(config, files):
        given.append(dict(files))
        return regrow.Task(Scale(), TensorDataset(Y, Y), loss=F.mse_loss, files={"words.txt": b"a b"})

    for stop_at in (0, None):
        train(make, tmp_path, stop_at=stop_at)
    assert given == [{}, {"words.txt": b"a b"}]
