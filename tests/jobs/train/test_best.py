"""The best checkpoint stays beside the newest."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset
from training_cases import IN_ORDER, Scale, train

import regrow
from regrow.runs.checkpoint import checkpoints_of, read_checkpoint

SETTINGS = IN_ORDER | {"train.steps": 8, "eval.every": 1, "optimizer.lr": 0.1}


def passing_by(config):
    """Each step takes the weight to 0.8 of itself, so at step 3 it passes the 0.512 that validation wants."""
    return regrow.Task(
        Scale(),
        TensorDataset(torch.ones(1), torch.zeros(1)),
        TensorDataset(torch.ones(1), torch.tensor([0.512])),
        F.mse_loss,
    )


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [3, 8]),
        ({"checkpoint.every": 1}, [3, 6, 7, 8]),
        ({"checkpoint.every": 2, "checkpoint.keep": None}, [2, 3, 4, 6, 8]),
        ({"checkpoint.every": 2, "checkpoint.keep": 1, "eval.checkpoints": True}, [3, 8]),
        ({"checkpoint.keep": "best"}, [3]),
    ],
)
def test_the_best_step_has_its_checkpoint(tmp_path, settings, kept):
    assert train(passing_by, tmp_path, SETTINGS | settings)["sweep"]["best"]["step"] == 3
    assert list(checkpoints_of(tmp_path)) == kept
    assert read_checkpoint(tmp_path, best=True).model["weight"].item() == pytest.approx(0.512)


def test_it_stays_across_resumes_and_can_be_asked_for_before_the_end(tmp_path):
    settings = SETTINGS | {"checkpoint.keep": 1}
    for stop_at in (2, 5, 6):
        train(passing_by, tmp_path, settings, stop_at=stop_at)
    assert (list(checkpoints_of(tmp_path)), read_checkpoint(tmp_path, best=True).step) == ([3, 6], 3)


@pytest.mark.parametrize("stop_at", [None, 4])
def test_patience_counts_the_evaluations_since_the_best_across_a_resume(tmp_path, stop_at):
    train(passing_by, tmp_path, SETTINGS | {"eval.patience": 2}, stop_at=stop_at)
    result = train(passing_by, tmp_path, SETTINGS | {"eval.patience": 2})
    assert (result["step"], result["stopped_by"], min(checkpoints_of(tmp_path))) == (5, "eval.patience", 3)


def test_it_stays_when_a_resume_does_not_validate(tmp_path):
    train(passing_by, tmp_path, SETTINGS, stop_at=4)
    train(passing_by, tmp_path, SETTINGS | {"eval.enabled": False, "checkpoint.keep": 1})
    assert list(checkpoints_of(tmp_path)) == [3, 8]


def test_an_average_is_of_the_newest_checkpoints_without_an_older_best(tmp_path):
    train(passing_by, tmp_path, SETTINGS | {"checkpoint.every": 1, "checkpoint.keep": 2})
    average = read_checkpoint(regrow.average(tmp_path))
    assert average.model["weight"].item() == pytest.approx((0.8**7 + 0.8**8) / 2)
