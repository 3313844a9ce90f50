"""Gradual pruning through `Regrower`. tests/integrations has it under DDP."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel

import regrow

X, Y = torch.linspace(-20, 20, 160).view(16, 10).sin(), torch.linspace(0, 9, 64).view(16, 4).cos()


def dense():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 4))


def make(start=1, **arguments):
    model = dense()
    regrow.sparsify(model, 0.2, start_density=start)
    optimizer, average = torch.optim.Adam(model.parameters(), 0.1), AveragedModel(model)
    regrower = regrow.Regrower(model, optimizer, 10, every=2, **{"final_density": 0.2} | arguments)
    regrower.follow(average)
    return model, optimizer, average, regrower


def train(model, optimizer, average, regrower, steps):
    for _ in range(steps):
        F.mse_loss(model(X), Y).backward()
        optimizer.step()
        optimizer.zero_grad()
        regrower.step()
        average.update_parameters(model)


def test_the_optimiser_and_the_average_go_on_as_with_masks():
    plain, history = dense(), []
    optimizer, masks = torch.optim.Adam(plain.parameters(), 0.1), {0: True, 2: True}
    for step in range(1, 11):
        optimizer.zero_grad()
        F.mse_loss(plain(X), Y).backward()
        optimizer.step()
        for index in masks:
            size = plain[index].weight.data.mul_(masks[index]).abs()
            if density := {2: 0.3728, 4: 0.2064, 5: 0.2}.get(step):
                masks[index] = size >= size.flatten().topk(math.ceil(density * size.numel())).values[-1]
            plain[index].weight.data *= masks[index]
        history.append(plain[0].weight.detach().clone())

    model, _, average, _ = parts = make(method="static")
    train(*parts, 10)
    torch.testing.assert_close(model[2].dense_weight(), plain[2].weight)
    torch.testing.assert_close(average.module[0].dense_weight(), torch.stack(history).mean(0) * masks[0])


@pytest.mark.parametrize("distribution", ["uniform", "erk", "global"])
def test_fresh_objects_resume_in_the_middle_of_the_fall(distribution):
    whole, resumed = (make(0.8, distribution=distribution) for _ in range(2))
    train(*whole, 3)
    for new, old in zip(resumed, whole, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    for parts in (whole, resumed):
        train(*parts, 7)
    for index in (0, 2):
        torch.testing.assert_close(resumed[index].state_dict(), whole[index].state_dict(), rtol=0, atol=0)
    assert whole[0][0].nonzeros + whole[0][2].nonzeros == 56 + (distribution == "erk")  # which rounds up twice


@pytest.mark.parametrize("wrong", [{"final_density": 10}, {"prune_until": 0}, {"distribution": "even"}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(regrow.InputError, match=f"{next(iter(wrong))} is "):
        make(**wrong)
