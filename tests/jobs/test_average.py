import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import QUIET, TAGGING, Scale, train, weights_of

import regrow
from regrow.runs.checkpoint import find_checkpoints, read_checkpoint

EVERY_STEP = {"checkpoint": {"every": 1, "keep": None}}
X = torch.tensor([[1.0], [2], [6], [10], [20], [3]])


def rising(config):
    """The weight is 1, 2 and 3 after the three steps."""
    return regrow.Task(Scale(0.0), TensorDataset(torch.ones(3), torch.ones(3)), loss=lambda output, _: -output.mean())


def normed(config):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1), nn.Linear(1, 1))
    return regrow.Task(model, TensorDataset(X, X.sin()), loss=F.mse_loss)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(rising, tmp_path_factory.mktemp("rising"), EVERY_STEP | {"batch.size": 1, "optimizer.lr": 1})["out"]


@pytest.mark.parametrize(("options", "weight"), [({}, 2), ({"decay": 0.9}, 1.29), ({"last": 2}, 2.5), ({"last": 1}, 3)])
def test_the_worked_averages(run, options, weight):
    folder = regrow.average(run, **options)
    assert weights_of(folder)["weight"].item() == pytest.approx(weight)
    assert regrow.average(run, **options) == folder
    assert len(find_checkpoints(run)) == 3  # a sweep of the run does not take it for a step


@pytest.mark.parametrize(
    ("options", "message"), [({"last": 4}, "has 3"), ({"decay": 1}, "below 1"), ({"last": 0}, "1 or")]
)
def test_an_average_that_cannot_be_made_is_refused(run, options, message):
    with pytest.raises(regrow.InputError, match=message):
        regrow.average(run, **options)


def test_nothing_is_overwritten(run, tmp_path):
    with pytest.raises(regrow.InputError, match="exists already"):
        regrow.average(run, to=tmp_path)


def test_an_average_cannot_pass_for_a_step_of_the_run(run):
    with pytest.raises(regrow.InputError, match="among a run's own files"):
        regrow.average(run, to=f"{run}/checkpoints/step-00000004")


def test_sparse_weights_are_matched_by_position_and_the_result_is_an_ordinary_checkpoint(tmp_path):
    train(TAGGING, tmp_path, EVERY_STEP | {"sparsity.block": 4})
    with pytest.raises(regrow.InputError, match="--trust-code"):
        regrow.average(tmp_path)
    folder = regrow.average(tmp_path, trust_code=True)
    history = torch.stack([weights_of(path)["first.up.weight"] for path in find_checkpoints(tmp_path)])
    positions = read_checkpoint(tmp_path).model["first.up.positions"]
    assert read_checkpoint(folder).model["first.up.positions"].equal(positions)
    mask = torch.zeros(24).index_fill(0, positions.long(), 1).view(6, 4).kron(torch.ones(4, 4))
    assert (history[0] * (1 - mask)).any()
    torch.testing.assert_close(weights_of(folder)["first.up.weight"], history.mean(0) * mask)
    assert regrow.evaluate(folder, QUIET, trust_code=True)["results"][0]["val"]["count"] == 7


def test_batch_norm_statistics_are_measured_anew_and_integers_stay_integers(tmp_path):
    settings = EVERY_STEP | {"train.steps": 3, "optimizer.lr": 0.3}
    train({"task": f"{__file__}:normed"}, tmp_path, settings)
    weights = weights_of(regrow.average(tmp_path, trust_code=True))
    inputs = X * weights["0.weight"] + weights["0.bias"]
    torch.testing.assert_close(weights["1.running_mean"], inputs.mean(0))
    torch.testing.assert_close(weights["1.running_var"], inputs.var(0))
    torch.testing.assert_close(weights["1.num_batches_tracked"], torch.tensor(3))
