"""Every back end that this machine can run, against dense float64."""

import itertools

import pytest
import torch
from kernel_problems import LONG_SIDES, assert_matches_dense, dense_weight, random_problem

from regrow.sparse.kernels import Plan, backend_name, cpu, sparse_linear

BLOCKS = [1, (4, 1), 4, 8, 16, 32, 64]
HALVES = [torch.bfloat16, torch.float16]
FILLED = [(1, (250, 125), 0.8), *((block, (256, 128), 0.8) for block in BLOCKS[1:4])]


@pytest.fixture
def without_pairs(monkeypatch):
    """The kernels on pairs of bf16 take subnormal numbers for zeros."""
    monkeypatch.setattr(cpu, "uses_pairs", lambda: False)


@pytest.mark.parametrize("block", BLOCKS)
def test_every_size_of_tile_and_edge_matches_dense(backend, block):
    assert backend_name() == backend
    for rows in 0, 1, 2, 3, 4, 5, 9, 16, 17, 33, 64, 65, 150:
        for out_features, in_features in (1, 1), (3, 50), (50, 3), (32, 64), (131, 77):
            assert_matches_dense(random_problem(rows, out_features, in_features, block))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(("rows", "out_features", "in_features", "density"), LONG_SIDES)
def test_layers_that_span_panels_and_runs_match_dense(backend, block, rows, out_features, in_features, density):
    assert_matches_dense(random_problem(rows, out_features, in_features, block, density))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_a_few_rows_whose_input_gradient_is_summed_in_groups_match_dense(variant, block, rows):
    assert_matches_dense(random_problem(rows, 4203, 125, block, 0.1))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("block", BLOCKS[:3])
@pytest.mark.parametrize(("sizes", "density"), [((4204, 124), 0.1), ((68, 1500), 0.25), ((132, 76), 0.03)])
def test_rows_across_the_lanes_match_dense(variant, dtype, block, sizes, density):
    for rows in 3, 5, 8:
        assert_matches_dense(random_problem(rows, *sizes, block, density, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("density", [0.8, 1.0])
@pytest.mark.parametrize("block", [1, (4, 1)])
def test_weights_that_are_filled_out_to_a_dense_matrix_match_dense(variant, dtype, density, block):
    for rows in 1, 3, 5, 40, 300:
        for out_features, in_features in (128, 128), (249 if block == 1 else 252, 379):
            assert_matches_dense(random_problem(rows, out_features, in_features, block, density, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("density", [0.7, 1.0])
def test_strips_that_are_filled_out_for_a_few_rows_match_dense(variant, dtype, block, density):
    side = 4 if block == (4, 1) else block
    for rows in 1, 2, 3, 5, 6, 7, 16, 28, 29, 56, 57:
        assert_matches_dense(random_problem(rows, 640 - side, 256 - (side if side < 64 else 0), block, density, dtype))


@pytest.mark.parametrize("block", BLOCKS[:5])
@pytest.mark.parametrize("empty", [slice(0, 16), slice(64, 112), slice(-32, None)], ids=["first", "middle", "last"])
def test_a_filled_pattern_may_have_outputs_without_weights(variant, block, empty):
    problem = random_problem(6, 384, 128, block, 0.95)
    plan = problem.plan
    kept = ~torch.isin(plan.coordinates()[0] * plan.block_outputs, torch.arange(384)[empty])
    problem.plan, problem.values = Plan(plan.positions[kept], 384, 128, block), problem.values[kept]
    assert_matches_dense(problem)


@pytest.mark.parametrize("block", [1, 16])
def test_a_layer_with_several_runs_and_panels_on_both_sides_matches_dense(variant, block):
    size = {"avx512": 1100, "avx2": 2100, "portable": 4200}[variant]  # a narrower tile fits more features
    assert_matches_dense(random_problem(9, size + 3, size + 5, block, 0.05))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_tensors_are_summed_in_float32(backend, block, dtype):
    for rows in 1, 3, 70, 300:
        assert_matches_dense(random_problem(rows, 131, 301, block, dtype=dtype))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.usefixtures("without_pairs")
def test_every_16_bit_number_is_read_and_rounded_as_pytorch_does(variant, dtype, rows):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(rows, -1)
    features = x.shape[1]
    diagonal = Plan(torch.arange(features) * (features + 1), features, features, 1)
    for factor in 1.0, 1.5, 0.375, -3.0:
        y = sparse_linear(x, torch.full((features, 1, 1), factor, dtype=dtype), None, diagonal)
        torch.testing.assert_close(y, (x.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("block", "sizes", "density"),
    [*((block, (131, 77), 0.3) for block in BLOCKS), *FILLED],
)
@pytest.mark.parametrize("rows", [1, 2, 9, 70])
def test_any_subset_of_the_gradients_can_be_asked_for(backend, block, sizes, density, rows):
    problem = random_problem(rows, *sizes, block, density)
    expected = problem.dense()[1:]
    for wanted in itertools.product([False, True], repeat=3):
        tensors = problem.x, problem.values, problem.bias
        leaves = [tensor.clone().requires_grad_(on) for tensor, on in zip(tensors, wanted, strict=True)]
        if any(wanted):
            sparse_linear(*leaves, problem.plan).backward(problem.grad)
        for leaf, on, gradient in zip(leaves, wanted, expected, strict=True):
            if on:
                torch.testing.assert_close(leaf.grad, gradient.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("block", BLOCKS[1:])
@pytest.mark.parametrize("rows", [1, 21])
def test_values_past_the_edge_are_ignored_even_if_not_finite(backend, block, rows):
    problem = random_problem(rows, 37, 21, block, density=1.0)
    values = problem.values.clone().requires_grad_()
    dense_weight(values, problem.plan).sum().backward()
    outside = values.grad == 0
    problem.values[outside] = torch.nan
    assert_matches_dense(problem)
    problem.x[0] = problem.grad[0] = torch.inf
    assert (problem.sparse()[2][outside] == 0).all()


@pytest.mark.parametrize(
    ("block", "sizes", "density"),
    [*((block, (901, 37), 0.3) for block in BLOCKS), *FILLED],
)
@pytest.mark.parametrize("rows", [2, 21])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["x", "values", "grad"])
def test_a_non_finite_number_reaches_only_what_it_is_connected_to(backend, block, sizes, density, rows, poison, name):
    problem = random_problem(rows, *sizes, block, density)
    getattr(problem, name).view(-1)[0] = poison
    x, grad = problem.x.double(), problem.grad.double()
    weight = dense_weight(problem.values.double(), problem.plan)
    connected = dense_weight(torch.ones_like(problem.values), problem.plan).bool()

    y, grad_x, grad_values, _ = problem.sparse()
    pairs = [
        (y, torch.where(connected, x[:, None, :] * weight, 0).sum(2) + problem.bias),
        (grad_x, torch.where(connected, grad[:, :, None] * weight, 0).sum(1)),
        (dense_weight(grad_values, problem.plan), torch.where(connected, grad.T @ x, 0)),
    ]
    for got, expected in pairs:
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("rows", [2, 9])
def test_a_pattern_without_blocks_leaves_the_bias(backend, block, rows):
    problem = random_problem(rows, 20, 30, block)
    problem.plan, problem.values = Plan(problem.plan.positions[:0], 20, 30, block), problem.values[:0]
    assert_matches_dense(problem)


def test_a_matrix_too_large_to_hold_or_to_index_in_32_bits_works(backend):
    size = 100_000
    plan = Plan(torch.tensor([5, 70_000 * size + 3, size * size - 1]), size, size, 1)
    x = torch.arange(float(size)).repeat(5, 1).requires_grad_()
    values = torch.tensor([2.0, 3.0, 4.0]).view(3, 1, 1).requires_grad_()
    y = sparse_linear(x, values, None, plan)
    y.sum().backward()
    assert y[4].nonzero().flatten().tolist() == [0, 70_000, 99_999]
    assert y[4, [0, 70_000, 99_999]].tolist() == [10, 9, 399_996]
    assert x.grad[4, [5, 3, 99_999, 0]].tolist() == [2, 3, 4, 0]
    assert values.grad.flatten().tolist() == [25, 15, 499_995]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("rows", [21, 70])
def test_features_without_weights_get_nothing_that_an_earlier_call_left(variant, block, rows):
    earlier = random_problem(rows, 1301, 2303, block, 0.05)
    earlier.x[:] = earlier.grad[:] = torch.nan
    earlier.sparse()
    assert_matches_dense(random_problem(rows, 1301, 2303, block, 0.002))
