"""`sparse_linear` behaves as `F.linear` does towards the rest of PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from kernel_problems import assert_matches_dense, dense_weight, random_problem
from torch.utils.flop_counter import FlopCounterMode

from regrow import InputError
from regrow.sparse.kernels import Plan, ops, sparse_linear


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 4)])
def test_the_input_may_have_any_leading_dimensions(backend, leading):
    problem = random_problem(1, 10, 7, 4)
    problem.x, problem.grad = torch.randn(*leading, 7), torch.randn(*leading, 10)
    assert_matches_dense(problem)


def test_tensors_may_have_any_strides_and_offsets(backend):
    problem = random_problem(20, 40, 24, 4)
    problem.x = problem.x.T.contiguous().T
    problem.values = problem.values.mT
    problem.bias = torch.randn(41)[1:]
    problem.grad = torch.randn(1).expand(20, 40)
    assert_matches_dense(problem)
    problem.x = torch.randn(20 * 24 + 1)[1:].view(20, 24)
    assert_matches_dense(problem)


def test_the_output_may_be_changed_in_place(backend):
    problem = random_problem(6, 10, 7, 1)
    bias = problem.bias.requires_grad_()
    sparse_linear(problem.x.view(2, 3, 7), problem.values, bias, problem.plan).mul_(2).sum().backward()
    assert bias.grad.tolist() == [12] * 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_as_it_does_for_a_dense_layer(backend, dtype):
    problem = random_problem(20, 40, 24, 4)
    results = []
    for linear in sparse_linear, lambda x, values, bias, plan: F.linear(x, dense_weight(values, plan), bias):
        leaves = [tensor.clone().requires_grad_() for tensor in (problem.x, problem.values, problem.bias)]
        with torch.autocast("cpu", dtype):
            y = linear(*leaves, problem.plan)
        results.append((y, *torch.autograd.grad(y, leaves, problem.grad.to(dtype))))
    torch.testing.assert_close(*results, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_float64_is_left_alone_by_autocast():
    problem = random_problem(5, 10, 7, 4, dtype=torch.float64)
    with torch.autocast("cpu"):
        torch.testing.assert_close(problem.sparse(), problem.dense(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("block", [1, 4])
def test_second_derivatives_match_finite_differences(block):
    problem = random_problem(3, 6, 5, block, dtype=torch.float64)
    leaves = [tensor.requires_grad_() for tensor in (problem.x, problem.values, problem.bias)]
    assert torch.autograd.gradgradcheck(lambda *tensors: sparse_linear(*tensors, problem.plan), leaves)


def test_a_gradient_penalty_reaches_the_values(backend):
    problem = random_problem(9, 10, 7, 4)
    x, values = problem.x.requires_grad_(), problem.values.requires_grad_()
    results = []
    for y in sparse_linear(x, values, None, problem.plan), F.linear(x, dense_weight(values, problem.plan)):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), values))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("input_needs_grad", "passes"), [(True, 3), (False, 2)])
def test_flops_are_counted_at_the_sparse_cost(device, input_needs_grad, passes):
    plan = Plan(torch.tensor([0, 2, 5], device=device), 8, 12, 4)
    x = torch.ones(2, 5, 12, device=device, requires_grad=input_needs_grad)
    values = torch.ones(3, 4, 4, device=device, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        sparse_linear(x, values, None, plan).sum().backward()
    assert counter.get_total_flops() == passes * 2 * 10 * 48
    assert values.grad.shape == values.shape


def test_the_operators_keep_to_their_schemas_and_shape_functions(backend):
    p = random_problem(5, 10, 7, 4)
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(ops.forward, (p.x, p.values, p.bias, p.plan.pattern_id, 10), test_utils=checks)
    torch.library.opcheck(
        ops.backward, (p.grad, p.x, p.values, p.plan.pattern_id, [True, False, True]), test_utils=checks
    )


def test_a_compiled_graph_is_whole_and_survives_a_new_pattern():
    problem = random_problem(5, 12, 8, 4, density=0.5)
    compiled = torch.compile(sparse_linear, backend="aot_eager", fullgraph=True)
    for stance in "default", "fail_on_recompile":
        leaves = [tensor.clone().requires_grad_() for tensor in (problem.x, problem.values, problem.bias)]
        with torch.compiler.set_stance(stance):
            y = compiled(*leaves, problem.plan)
        assert_matches_dense(problem, (y.detach(), *torch.autograd.grad(y, leaves, problem.grad)))
        problem.plan = Plan(torch.arange(len(problem.values), dtype=torch.int32), 12, 8, 4)


def test_a_plan_keeps_its_pattern_when_the_positions_are_rewritten(backend):
    positions = torch.tensor([1])
    plan = Plan(positions, 1, 2, 1)
    positions[0] = 0
    assert sparse_linear(torch.tensor([2.0, 3.0]), torch.ones(1, 1, 1), None, plan).item() == 3


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("x", torch.ones(7, 5), r"7 input features got an input of shape \[7, 5\]"),
        ("x", torch.ones(()), r"input of shape \[\]"),
        (
            "x",
            torch.ones(5, 7, dtype=torch.float64),
            r"values in torch.float32 on cpu, but got an input in torch.float64",
        ),
        ("values", torch.ones(1, 1, 1), r"values of shape \[1, 1, 1\]"),
        ("bias", torch.ones(9), r"bias of shape \[9\]; its pattern needs \[10\]"),
    ],
)
def test_mismatched_tensors_are_explained(name, tensor, message):
    problem = random_problem(5, 10, 7, 4)
    setattr(problem, name, tensor)
    with pytest.raises(InputError, match=message):
        problem.sparse()
