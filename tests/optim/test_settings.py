import pytest
import torch
from torch import nn

from regrow.base.errors import InputError
from regrow.config.optimizer import OptimizerSection
from regrow.config.precision import PrecisionSection
from regrow.optim.builtin import BuiltinOptimizer
from regrow.optim.settings import parameter_settings
from regrow.sparse.linear import SparseLinear


class Rescale(nn.Module):
    """A home-made RMSNorm that nothing in its names gives away."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))


class PlaneNorm(Rescale):
    pass


def tied_model():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "body": nn.Linear(3, 3), "head": nn.Linear(3, 5)})
    model.head.weight = model.embed.weight
    return model


def settings_of(model, **keys):
    return parameter_settings(model, OptimizerSection(**keys))


@pytest.mark.parametrize(
    "keys", [{"name": name} for name in ("sgd", "adam", "adamw", "rmsprop", "lamb", "lars")] + [{"l2": 0.1}]
)
def test_with_zero_gradients_only_weight_matrices_shrink(keys):
    matrices = {
        "norm_proj": nn.Linear(4, 4),
        "bias": nn.Linear(4, 1),
        "squeeze": nn.Conv2d(4, 1, 1),
        "sparse": SparseLinear(8, 8, density=0.5),
        "one_weight": SparseLinear(4, 4, density=0.01),
        "one_block": SparseLinear(4, 4, density=0.5, block=4),
    }
    norms = {
        "dense": nn.LayerNorm(4),
        "plane": nn.LayerNorm([4, 4]),
        "batch": nn.BatchNorm1d(4),
        "rms": Rescale(4),
        "channels": Rescale(1, 4, 1, 1),
        "own_plane": PlaneNorm(4, 4),
    }
    parameters = dict((model := nn.ModuleDict(matrices | norms)).named_parameters())
    for parameter in parameters.values():
        nn.init.ones_(parameter)
    section = OptimizerSection(lr=0.01, weight_decay=0.1, **keys)
    optimizer = BuiltinOptimizer(parameters, parameter_settings(model, section), section, PrecisionSection(), seed=0)
    optimizer.step({name: torch.zeros_like(parameter) for name, parameter in parameters.items()}, 0, section.lr)

    changed = {name for name, parameter in parameters.items() if (parameter != 1).any()}
    dense = {"norm_proj.weight", "bias.weight", "squeeze.weight"}
    assert changed == dense | {"sparse.values", "one_weight.values", "one_block.values"}
    assert all((parameters[name] < 1).all() for name in changed)


@pytest.mark.parametrize("order", [list, reversed])
def test_the_longest_pattern_decides_each_setting(order):
    groups = [("*", {"lr_scale": 2}), ("body", {"lr_scale": 3, "weight_decay": 0.5}), ("body.weight", {"lr_scale": 0})]
    settings = settings_of(tied_model(), weight_decay=0.1, groups=dict(order(groups)))
    assert {name: (each.lr_scale, each.weight_decay) for name, each in settings.items()} == {
        "embed.weight": (2, 0.1),
        "body.weight": (0, 0.5),
        "body.bias": (3, 0),
        "head.bias": (2, 0),
    }


def test_a_pattern_that_names_only_biases_makes_them_decay():
    settings = settings_of(tied_model(), groups={"*.bias": {"weight_decay": 0.2}})
    assert {name for name, each in settings.items() if each.weight_decay == 0.2} == {"body.bias", "head.bias"}


def test_a_tied_weight_answers_to_any_of_its_names():
    assert settings_of(tied_model(), groups={"head.weight": {"lr_scale": 5}})["embed.weight"].lr_scale == 5
    model = tied_model()
    assert list(settings_of(model, freeze="head")) == ["body.weight", "body.bias"]
    assert not model.embed.weight.requires_grad


def test_what_the_model_froze_stays_frozen():
    model = tied_model()
    model.body.requires_grad_(False)
    assert list(settings_of(model)) == ["embed.weight", "head.bias"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"freeze": "body.wieght"}, "optimizer.freeze.*did you mean 'body.weight'"),
        ({"groups": {"tail": {"lr_scale": 2}}}, "optimizer.groups: 'tail' matches nothing"),
        ({"freeze": "*"}, "optimizer.freeze leaves no parameter to train"),
    ],
)
def test_a_pattern_that_must_be_a_slip_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        settings_of(tied_model(), **keys)
