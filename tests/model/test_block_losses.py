"""Terms that blocks add to the loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import IN_ORDER, train, weights_of

import regrow

X, Y = torch.linspace(-2, 2, 21).view(7, 3).sin(), torch.linspace(0, 9, 7).view(7, 1).cos()


def chain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def task_with(block_losses):
    return lambda _: regrow.Task(
        chain(), TensorDataset(X, Y), TensorDataset(X, Y), F.mse_loss, block_losses=block_losses
    )


@pytest.mark.parametrize("settings", [{}, {"batch.micro": 3}, {"batch.micro": 3, "layout.recompute": True}])
def test_the_update_and_the_scores_are_those_of_the_whole_batch_in_plain_pytorch(tmp_path, settings):
    def terms(model):
        activity = model[:2](X).square().mean() + model[:4](X).square().mean()
        return {"activity_loss": activity, "size_loss": model[4].weight.abs().sum(), "loss": F.mse_loss(model(X), Y)}

    plain = chain()
    sum(terms(plain).values()).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    losses = {
        "[13]": lambda _, output: {"activity": output.square().mean()},
        "4": lambda module, _: {"size": module.weight.abs().sum()},
    }
    val = train(task_with(losses), tmp_path, IN_ORDER | settings)["val"]
    torch.testing.assert_close(weights_of(tmp_path), plain.state_dict())
    expected = {name: term.item() for name, term in terms(plain).items()}
    assert val == pytest.approx(expected | {"count": 7, "loss": sum(expected.values())}, rel=1e-5)


@pytest.mark.parametrize(
    ("losses", "message"), [({"9": print}, "'9' matches nothing"), ({"1": lambda _, x: x}, "a dict of tensors")]
)
def test_a_wrong_name_or_answer_is_refused(tmp_path, losses, message):
    with pytest.raises(regrow.InputError, match=message):
        train(task_with(losses), tmp_path)
