"""With PyTorch's own losses, the update is the whole batch's whatever `batch.micro` is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from training_cases import IN_ORDER, train, weights_of

import regrow

WEIGHTS = torch.tensor([0.1, 1.0, 5.0])
INPUTS = torch.linspace(-1, 1, 32).view(8, 4).sin()
LABELS = torch.tensor([0, 0, 0, 2, 1, 2, 2, 0])
REAL = (F.one_hot(LABELS).float(), torch.arange(1.0, 25).view(8, 3))


def linear():
    layer = nn.Linear(4, 3, bias=False)
    layer.weight.data = torch.linspace(-1, 1, 12).view(3, 4)
    return layer


def task_with(loss, targets=LABELS):
    items = list(zip(INPUTS, zip(*targets, strict=True) if isinstance(targets, tuple) else targets, strict=True))
    return lambda config: regrow.Task(linear(), items, items, loss)


@pytest.mark.parametrize("micro", [3, 8])
@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), LABELS),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), LABELS),
        (nn.CrossEntropyLoss(ignore_index=2), LABELS),
        (lambda x, y: 2 * F.nll_loss(x.log_softmax(1), y, WEIGHTS), LABELS),
        (lambda x, y: {"plain": F.cross_entropy(x, y), "weighted": F.cross_entropy(x, y, WEIGHTS)}, LABELS),
        (nn.CrossEntropyLoss(WEIGHTS), REAL[0]),
        (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), REAL[0]),
        (lambda x, y: F.mse_loss(x, y[0], weight=y[1]), REAL),
        (lambda x, y: F.cross_entropy(x[y != 0], y[y != 0]), torch.tensor([1, 0, 0, 2, 1, 2, 2, 0])),
        (lambda x, y: F.mse_loss(x[~y.isnan()], y[~y.isnan()]), REAL[1].where(REAL[1] % 7 > 2, torch.nan) / 24),
    ],
)
def test_a_weighted_loss_gives_the_update_and_the_score_of_the_whole_batch(tmp_path, loss, targets, micro):
    def whole(layer):
        terms = loss(layer(INPUTS), targets)
        return sum(terms.values()) if isinstance(terms, dict) else terms

    layer = linear()
    whole(layer).backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    result = train(task_with(loss, targets), tmp_path, IN_ORDER | {"batch.size": 8, "batch.micro": micro})
    torch.testing.assert_close(weights_of(tmp_path)["weight"], layer.weight.detach())
    assert result["val"]["loss"] == pytest.approx(whole(layer).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss(reduction="sum"), "is a sum"),
        (lambda x, y: F.kl_div(x, x.exp().detach(), reduction="sum"), "is a sum"),
        (lambda x, y: F.cross_entropy(x[y != 2], y[y != 2]), "do not follow from the target"),
        (lambda x, y: F.cross_entropy(x, y) + F.cross_entropy(x, y, WEIGHTS), "different numbers of items"),
        (lambda x, y: F.cross_entropy(x, 2 - y, WEIGHTS), "do not follow from the target"),
    ],
)
def test_a_loss_whose_whole_mean_cannot_be_had_is_refused_only_when_the_batch_is_split(tmp_path, loss, message):
    with pytest.raises(regrow.InputError, match=message):
        train(task_with(loss), tmp_path / "split", IN_ORDER | {"batch.size": 8, "batch.micro": 3})
    assert train(task_with(loss), tmp_path / "whole", IN_ORDER | {"batch.size": 8})["finished"]


def test_a_run_that_was_begun_before_the_check_goes_on(tmp_path, monkeypatch):
    summed, settings = task_with(nn.CrossEntropyLoss(reduction="sum")), {"batch.micro": 3, "train.steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr("regrow.model.network.find_denominators", lambda *_, **__: {})
        train(summed, tmp_path, settings, stop_at=1)
    assert train(summed, tmp_path, settings)["finished"]
