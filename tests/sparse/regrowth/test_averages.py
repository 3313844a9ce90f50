import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from regrow import InputError, Regrower, SparseLinear, sparsify

DECAY = 0.9


class Loop:
    """A model whose pattern changes after every third step."""

    def __init__(self, model=None, **settings):
        torch.manual_seed(0)
        if model is None:
            model = nn.Sequential(nn.Linear(24, 30), nn.Tanh(), nn.Linear(30, 8))
            sparsify(model, 0.3, init="fresh")
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.1)
        self.regrower = Regrower(model, self.optimizer, total_steps=100, **{"every": 3} | settings)

    def run(self, steps, after_update=lambda: None):
        for _ in range(steps):
            self.model(torch.randn(5, 24)).square().mean().backward()
            self.optimizer.step()
            self.regrower.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                after_update()


def averaged_model(model, **options):
    average = AveragedModel(model, **options)
    average.update_parameters(model)
    return average, average.module, partial(average.update_parameters, model)


def by_hand(update):
    def make(model):
        average = copy.deepcopy(model).requires_grad_(False)
        return average, average, partial(update, average, model)

    return make


def whole_state(average, model):
    """As timm's ModelEmaV2, which averages integers too."""
    for mean, live in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        mean.copy_(DECAY * mean + (1 - DECAY) * live)


def integers_first(average, model):
    """As timm's ModelEmaV3."""
    pairs = list(zip(average.state_dict().values(), model.state_dict().values(), strict=True))
    for mean, live in pairs:
        if not mean.is_floating_point():
            mean.copy_(live)
    torch._foreach_lerp_(*zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True), 1 - DECAY)


def through_data(average, model):
    for mean, live in zip(average.parameters(), model.parameters(), strict=True):
        mean.data -= (1 - DECAY) * (mean.data - live.data)


AVERAGES = {
    "multi_avg_fn": partial(averaged_model, multi_avg_fn=get_ema_multi_avg_fn(DECAY)),
    "use_buffers": partial(averaged_model, multi_avg_fn=get_ema_multi_avg_fn(DECAY), use_buffers=True),
    "avg_fn": partial(averaged_model, avg_fn=lambda mean, live, _: mean + (live - mean) * (1 - DECAY)),
    "whole state": by_hand(whole_state),
    "integers first": by_hand(integers_first),
    "through data": by_hand(through_data),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_a_followed_average_is_that_of_the_masked_dense_weights(kind):
    loop = Loop()
    average, inner, update = AVERAGES[kind](loop.model)
    loop.regrower.follow(average)
    layer, first = loop.model[0], loop.model[0].mask()
    expected = layer.dense_weight().detach()

    def update_both():
        update()
        expected.mul_(layer.mask()).lerp_(layer.dense_weight(), 1 - DECAY)

    loop.run(10, update_both)
    assert not layer.mask().equal(first)
    assert inner[0].mask().equal(layer.mask())
    torch.testing.assert_close(inner[0].dense_weight(), expected)


@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_that_is_not_followed_refuses_the_update_that_would_spoil_it(kind):
    loop = Loop()
    average, inner, update = AVERAGES[kind](loop.model)
    loop.run(2, update)
    assert inner[0].positions.equal(loop.model[0].positions)
    kept = inner[0].dense_weight().detach()
    with pytest.raises(InputError, match=r"layer '0'.*regrower\.follow"):
        loop.run(1, update)
    assert inner[0].dense_weight().equal(kept)

    loop.regrower.follow(average)
    assert inner[0].dense_weight().equal(kept * loop.model[0].mask())
    loop.run(4, update)


@pytest.mark.parametrize("moved", [False, True])
def test_an_average_of_the_whole_state_keeps_a_static_pattern(moved):
    torch.manual_seed(0)
    layer = SparseLinear(300, 300, density=0.01)
    average = copy.deepcopy(layer)
    if moved:
        average.to_empty(device="cpu").load_state_dict(layer.state_dict())
    whole_state(average, layer)
    assert average.positions.equal(layer.positions)


def test_an_average_may_start_once_the_pattern_is_fixed():
    loop, seen = Loop(until=0.05), []
    average = AveragedModel(loop.model)
    loop.run(5)
    loop.run(3, lambda: (average.update_parameters(loop.model), seen.append(loop.model[0].dense_weight())))
    torch.testing.assert_close(average.module[0].dense_weight(), torch.stack(seen).mean(0))


def test_a_copy_that_takes_the_models_parameters_takes_their_pattern():
    loop = Loop()
    target = copy.deepcopy(loop.model)
    loop.run(4)
    for kept, live in zip(target.parameters(), loop.model.parameters(), strict=True):
        kept.data.copy_(live)
    assert target[0].dense_weight().equal(loop.model[0].dense_weight())


def test_a_snapshot_stays_as_it_was_and_can_be_run_saved_and_loaded():
    loop, x = Loop(), torch.randn(4, 24)
    best, expected, file = copy.deepcopy(loop.model), loop.model(x), io.BytesIO()
    loop.run(7)
    assert best(x).equal(expected)
    assert torch.compile(best, backend="aot_eager", fullgraph=True)(x).equal(expected)
    masked = torch.compile(lambda: best[0].dense_weight() + best[0].mask(), backend="aot_eager", fullgraph=True)
    assert masked().equal(best[0].dense_weight() + best[0].mask())
    assert type(copy.deepcopy(best)[0].values) is nn.Parameter

    torch.save(best.state_dict(), file)
    best.load_state_dict(loop.model.state_dict())
    assert best(x).equal(loop.model(x))
    file.seek(0)
    loop.model.load_state_dict(torch.load(file, weights_only=True))
    assert loop.model(x).equal(expected)


def test_a_copy_can_be_trained_on_its_own():
    loop = Loop()
    twin = copy.deepcopy(loop.model)
    loop.run(7)
    again = Loop()
    torch.manual_seed(1)
    again.run(4)
    twin_loop = Loop(twin)
    torch.manual_seed(1)
    twin_loop.run(4)
    torch.testing.assert_close(twin.state_dict(), again.model.state_dict(), rtol=0, atol=0)


def test_an_average_inside_the_model_can_be_followed():
    model = Loop().model
    both = nn.ModuleDict({"live": model, "average": copy.deepcopy(model).requires_grad_(False)})
    both.forward = model.forward
    loop = Loop(both)
    loop.regrower.follow(both["average"])
    loop.run(4, partial(through_data, both["average"], model))
    assert both["average"][2].positions.equal(model[2].positions)


def test_what_is_no_copy_of_the_model_cannot_be_followed():
    loop = Loop()
    others = {
        "has 0 sparse layers": nn.Linear(2, 2),
        "and the trained one has 0 others": loop.model,
        "layer '1' differs from '2'": nn.Sequential(SparseLinear(24, 30, 0.3), SparseLinear(30, 8, 0.5)),
        "got a dict": {},
        "do not have the shapes": [],
    }
    for message, other in others.items():
        with pytest.raises(InputError, match=message):
            loop.regrower.follow(other)


def test_a_followed_list_of_tensors_averages_as_a_followed_copy_does():
    loop = Loop()
    average, listed = copy.deepcopy(loop.model), [parameter.detach().clone() for parameter in loop.model.parameters()]
    loop.regrower.follow(average)
    loop.regrower.follow(listed)

    def update():
        for means in (listed, list(average.parameters())):
            torch._foreach_lerp_(means, list(loop.model.parameters()), 1 - DECAY)

    loop.run(7, update)
    torch.testing.assert_close(listed, [parameter.detach() for parameter in average.parameters()], rtol=0, atol=0)
    with pytest.raises(InputError, match="do not have the shapes"):
        loop.regrower.follow(listed[::-1])


def test_noise_may_be_added_to_a_copy_that_a_regrowth_left_behind():
    loop = Loop()
    best = copy.deepcopy(loop.model)
    loop.run(3)
    before, noise = best[0].values.tolist(), torch.randn(best[0].values.shape)
    with torch.no_grad():
        best[0].values.add_(noise)
    assert best[0].values.tolist() == (torch.tensor(before) + noise).tolist()
