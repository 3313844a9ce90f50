import math

import pytest

from regrow.sparse.densities import share_density


def test_erk_fills_the_small_kernel_and_shares_the_rest():
    shapes = {"a": (32, 16, 1, 1), "b": (32, 32, 3, 3), "c": (32, 16, 3, 3)}
    densities = share_density(shapes, 0.2, "erk")
    assert densities["a"] == 1
    assert [densities[name] * math.prod(shape) for name, shape in shapes.items()] == pytest.approx(
        [512, 1329, 1026], abs=1
    )


def test_erk_fills_a_layer_that_only_the_leftovers_push_past_one():
    # 1,660 weights over dimensions of 4 + 28 + 208 give b 193.7 of its 196. With what a cannot take, it gets 196.5.
    shapes = {"a": (2, 2), "b": (14, 14), "c": (104, 104)}
    densities = share_density(shapes, 1660 / 11016, "erk")
    assert densities == pytest.approx({"a": 1, "b": 1, "c": 1460 / 10816})
