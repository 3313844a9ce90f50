"""A step that meets a value which is not finite."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import IN_ORDER, Scale, line, train, weights_of

import regrow
from regrow.runs.checkpoint import read_checkpoint


@dataclass
class Turn:
    """Makes a block's output, or the gradient that it passes back, NaN for inputs from 3 on."""

    where: str

    def __call__(self, config):
        model = nn.Sequential()
        for name in ("one", "two", "three"):
            model.add_module(name, Scale())
        model.two.register_forward_hook(self.hook)
        return regrow.Task(model, TensorDataset(torch.arange(1.0, 7), torch.zeros(6)), loss=F.mse_loss)

    def hook(self, _, inputs, output):
        if inputs[0] > 2.5 and self.where == "output":
            return output * math.nan
        if inputs[0] > 2.5:
            output.register_hook(lambda gradient: gradient * math.nan)
        return None


@pytest.mark.parametrize("where", ["output", "gradients"])
@pytest.mark.parametrize("check", [False, True])
def test_a_nan_stops_the_run_with_its_step_and_block_and_keeps_the_last_good_checkpoint(tmp_path, where, check):
    settings = IN_ORDER | {"batch.size": 1, "optimizer.lr": 1e-3, "checkpoint.every": 1, "log.check_finite": check}
    with pytest.raises(regrow.RunError, match=f"^step 3: .* in the {where} of block 'two'"):
        train(Turn(where), tmp_path, settings | {"checkpoint.keep": 1})
    assert read_checkpoint(tmp_path).step == 2
    assert all(weight.isfinite() for weight in weights_of(tmp_path).values())


def test_endless_overflow_stops_the_run_and_never_pushes_out_the_last_good_checkpoint(tmp_path):
    settings = IN_ORDER | {"batch.size": 1, "optimizer.lr": 1e-3, "checkpoint.every": 1, "checkpoint.keep": 1}
    scaled = {"precision.loss_scale": "dynamic", "precision.max_skips": 3}
    with pytest.raises(regrow.RunError, match=r"^step 5: 3 updates in a row.* output of block 'two'"):
        train(Turn("output"), tmp_path / "patient", settings | scaled)
    assert (tmp_path / "patient/checkpoints/step-00000002").exists()
    with pytest.raises(regrow.RunError, match=r"^step 3: .* output of block 'two'"):
        train(Turn("output"), tmp_path / "checked", settings | scaled | {"log.check_finite": True})


def test_weights_that_an_update_made_infinite_are_never_saved(tmp_path):
    with pytest.raises(regrow.RunError, match=r"step 1: the update left 0\.weight"):
        train(line(), tmp_path, {"optimizer.lr": 1e38})
    assert not list(tmp_path.glob("checkpoints/*"))
