import itertools
import math

import pytest
import torch

from regrow.optim.norms import clip_factor, gradient_norms, total_norm


def test_norms_of_3_and_4_clipped_at_1_are_scaled_by_a_fifth():
    total = total_norm(gradient_norms({"a": torch.tensor([3.0]), "b": torch.full((2, 2), -2.0)}))
    assert total == 5
    assert clip_factor(total, 1.0) == pytest.approx(0.2)


def test_gradients_are_never_scaled_up():
    assert clip_factor(0.5, 1.0) == clip_factor(total_norm({}), 1.0) == clip_factor(1e9, None) == 1


def test_the_total_does_not_depend_on_the_order_of_arrival():
    norms = {"a": 0.1, "b": 1e-9, "c": 7.3, "d": 1e4}
    assert len({total_norm(dict(order)) for order in itertools.permutations(norms.items())}) == 1


def test_the_norm_of_millions_of_entries_is_accurate():
    gradient = torch.randn(4_000_037, generator=torch.Generator().manual_seed(0))
    assert gradient_norms({"g": gradient})["g"] == pytest.approx(gradient.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize("size", [5, 100_000])
@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_one_bad_entry_shows_in_the_total(size, place, bad):
    gradient = torch.ones(size)
    gradient[place] = bad
    assert not math.isfinite(total_norm(gradient_norms({"good": torch.ones(3), "bad": gradient})))
