"""The kernels on pairs of bf16 against dense float64: emulated everywhere, and on the instruction if it is there."""

import pytest
import torch
import torch.nn.functional as F
from kernel_problems import assert_matches_dense, assert_same_bits_on_any_threads, dense_weight, random_problem

from regrow.sparse.kernels import Plan, cpu, sparse_linear
from regrow.sparse.kernels.feed_forward import sparse_feed_forward

BLOCKS = [1, (4, 1), 4, 8, 16, 32]


@pytest.fixture(autouse=True, params=[name for name in cpu.VARIANTS if cpu._native.has_pairs(name)])
def paired(request, use_backend, monkeypatch):
    use_backend(request.param)
    monkeypatch.setattr(cpu, "uses_pairs", lambda: True)


def problem_of(*sizes):
    return random_problem(*sizes, dtype=torch.bfloat16)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        (64, 1, 1, 0.3),
        (65, 131, 77, 0.3),
        (67, 4200, 45, 0.1),
        (70, 45, 4200, 0.1),
        (1100, 140, 50, 0.1),
        (70, 252, 250, 0.9),
        (270, 128, 128, 0.9),
    ],
    ids=str,
)
def test_the_output_and_gradients_match_dense(block, sizes):
    *shape, density = sizes
    assert_matches_dense(problem_of(*shape, block, density))


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_either_gradient_can_be_asked_for_alone(block):
    problem = problem_of(70, 131, 77, block, 0.3)
    for index, together in enumerate(problem.sparse()[1:3]):
        leaves = [problem.x.clone(), problem.values.clone()]
        leaves[index].requires_grad_()
        sparse_linear(*leaves, None, problem.plan).backward(problem.grad)
        assert leaves[index].grad.equal(together)


def test_every_normal_number_is_exact_and_a_subnormal_one_is_zero():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(256, 256)
    diagonal = Plan(torch.arange(256) * 257, 256, 256, 1)
    y = sparse_linear(x, torch.full((256, 1, 1), 1.5, dtype=torch.bfloat16), None, diagonal)
    expected = x.float().masked_fill(x.float().abs() < torch.finfo().smallest_normal, 0) * 1.5
    torch.testing.assert_close(y, expected.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [1, 4])
def test_a_nan_reaches_only_what_it_is_connected_to(block):
    problem = problem_of(70, 64, 48, block, 0.3)
    problem.x[5, 7] = torch.nan
    expected = torch.zeros(70, 64, dtype=torch.bool)
    expected[5] = dense_weight(torch.ones_like(problem.values), problem.plan)[:, 7] != 0
    assert problem.sparse()[0].isnan().equal(expected)


@pytest.mark.parametrize(("first", "second"), [(1, 4), ((4, 1), 1), (4, 16)], ids=str)
def test_a_feed_forward_block_matches_dense(first, second):
    up, down = problem_of(69, 150, 40, first, 0.3), problem_of(69, 40, 150, second, 0.3)
    leaves = [each.requires_grad_() for each in (up.x, up.values, down.values)]
    got = sparse_feed_forward(up.x, "gelu", (up.values, None, up.plan), (down.values, None, down.plan))
    hidden = F.gelu(up.x.double() @ dense_weight(up.values.double(), up.plan).T)
    expected = hidden @ dense_weight(down.values.double(), down.plan).T
    for ours, theirs in zip(
        *([y, *torch.autograd.grad(y, leaves, down.grad.to(y.dtype))] for y in (got, expected)), strict=True
    ):
        assert (ours.double() - theirs).norm() < 0.01 * theirs.double().norm()


def test_the_bits_do_not_depend_on_the_thread_count():
    assert_same_bits_on_any_threads(problem_of(1100, 300, 140, 4, 0.1).sparse)
