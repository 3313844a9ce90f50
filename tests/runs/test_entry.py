import math

import numpy as np
import pytest
import torch

from regrow.runs.trackers.entry import histogram


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_large_strided_tensor_agrees_with_numpy(dtype):
    tensor = torch.randn(700, 500, generator=torch.Generator().manual_seed(0)).relu().to(dtype).T
    values = tensor.double().numpy() / 8
    counts, edges, statistics = histogram(tensor, 13, scale=8)
    expected_counts, expected_edges = np.histogram(values, 13)
    assert counts == expected_counts.tolist()
    assert edges == pytest.approx(expected_edges)
    assert statistics == pytest.approx(
        {"mean": values.mean(), "std": values.std(), "min": 0, "max": values.max(), "zeros": (values == 0).mean()}
    )


def test_what_is_not_finite_is_counted_apart():
    counts, edges, statistics = histogram(torch.tensor([0.0, 1.0, 4.0, math.nan, -math.inf]), 2)
    assert (counts, edges, statistics["max"], statistics["not_finite"]) == ([2, 1], [0, 2, 4], 4, pytest.approx(0.4))
    assert histogram(torch.full((3,), math.inf), 2) == ([], [], {"not_finite": 1})


def test_a_constant_has_one_bin_and_an_empty_tensor_none():
    assert histogram(torch.tensor(2.0**100), 8)[:2] == ([1], [2.0**100] * 2)
    assert histogram(torch.empty(0, 3), 8) == ([], [], {})


def test_the_widest_range_loses_no_value():
    assert sum(histogram(torch.tensor([-1e308, 0, 1e308], dtype=torch.float64), 4).counts) == 3
