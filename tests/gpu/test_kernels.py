"""The Triton kernels on a real card, through the public layer, against dense float64 on the CPU."""

import copy
import itertools

import pytest
import torch
from kernel_problems import LONG_SIDES, Problem, assert_matches_dense, dense_weight, random_problem
from rigl_scores import rigl_scores

from regrow import SparseLinear
from regrow.sparse.kernels import Plan, gpu, sparse_linear
from regrow.sparse.kernels.gpu import table
from regrow.sparse.pattern import BLOCKS, SQUARES
from regrow.sparse.regrowth.rules import POOLINGS
from tests.sparse.kernels import test_conv as conv_cases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

DEVICE = "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ONE_OF_EACH_KIND = [1, 4, 32]  # gathered, padded for `tl.dot`, and whole


@pytest.fixture(autouse=True)
def _sums_in_fp32():
    exact = {
        "fp32_precision": "ieee",
        "allow_bf16_reduced_precision_reduction": False,
        "allow_fp16_reduced_precision_reduction": False,
    }
    before = {name: getattr(torch.backends.cuda.matmul, name) for name in exact}
    for name, value in exact.items():  # monkeypatch cannot undo these
        setattr(torch.backends.cuda.matmul, name, value)
    yield
    for name, value in before.items():
        setattr(torch.backends.cuda.matmul, name, value)


@pytest.fixture(params=["sparse", "expanded"])
def route(request, monkeypatch):
    asked = []
    monkeypatch.setattr(table, "expands", lambda *_: asked.append(True) or request.param == "expanded")
    yield
    assert asked, "the layer did not reach the Triton kernels"


sparse_route = pytest.mark.parametrize("route", ["sparse"], indirect=True)


def layer_of(problem):
    mask = dense_weight(torch.ones_like(problem.values), problem.plan)
    layer = SparseLinear.from_mask(mask, mask, block=problem.plan.block, bias=problem.bias)
    with torch.no_grad():
        layer.values.copy_(problem.values)  # with whatever lies past the edge
    return layer.to(DEVICE)


def on_device(problem):
    """The output, then the gradients of the input, the values and the bias, back on the CPU."""
    layer, x = layer_of(problem), problem.x.to(DEVICE, copy=True).requires_grad_()
    y = layer(x)
    gradients = torch.autograd.grad(y, (x, layer.values, layer.bias), problem.grad.to(DEVICE))
    return [tensor.detach().cpu() for tensor in (y, *gradients)]


def check(*sizes, **options):
    problem = random_problem(*sizes, **options)
    assert_matches_dense(problem, on_device(problem))


# Each new dtype, block or alignment is compiled, at about a second a kernel, so the cases share their shapes.


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", BLOCKS)
@sparse_route
def test_aligned_layers_match_dense(route, block, dtype):
    check(272, 320, 576, block, dtype=dtype)


@pytest.mark.parametrize(("block", "dtype"), list(zip(BLOCKS, itertools.cycle(DTYPES))), ids=str)
def test_ragged_layers_match_dense(route, block, dtype):
    for rows in 0, 17, 150:
        for out_features, in_features in (3, 50), (50, 3), (131, 301):
            check(rows, out_features, in_features, block, dtype=dtype)


@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize(
    ("rows", "out_features", "in_features", "density"),
    [
        pytest.param(1, 1, 1, 1.0, id="ones"),
        *LONG_SIDES,
    ],
)
def test_long_and_short_sides_match_dense(route, block, rows, out_features, in_features, density):
    check(rows, out_features, in_features, block, density)


@pytest.mark.parametrize("block", ONE_OF_EACH_KIND)
@sparse_route
def test_a_view_gives_the_bits_of_its_copy(route, block):
    problem = random_problem(272, 320, 576, block, dtype=torch.bfloat16)
    layer, x = layer_of(problem), problem.x.to(DEVICE)
    results = []
    for given in x, torch.cat([x[:, :1], x], 1)[:, 1:]:
        y = layer(given.requires_grad_())
        results.append((y, *torch.autograd.grad(y, (given, layer.values), problem.grad.to(DEVICE))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("block", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["x", "values", "grad"])
def test_a_non_finite_number_reaches_what_it_does_on_the_cpu(route, block, poison, name):
    problem = random_problem(21, 901, 37, block)
    getattr(problem, name).view(-1)[0] = poison
    torch.testing.assert_close(on_device(problem), list(problem.sparse()), rtol=0, atol=3e-4, equal_nan=True)


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("name", ["3x3", "everything"])
def test_a_convolution_keeps_a_nan_to_what_it_is_connected_to(name, block):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        conv_cases.assert_poison_reaches_only_its_connections(conv_cases.GEOMETRIES[name], block, device=DEVICE)


def test_cuda_graphs_follow_a_new_pattern():
    model = torch.nn.Sequential(SparseLinear(64, 64, 0.1), torch.nn.Tanh(), SparseLinear(64, 64, 0.1)).to(DEVICE)
    compiled, x = torch.compile(model, mode="reduce-overhead"), torch.randn(32, 64, device=DEVICE)
    for step in range(6):  # a graph is recorded in the second, and replayed from the third
        if step == 4:
            model[0].reset_parameters()
        model.zero_grad()
        eager = copy.deepcopy(model)
        eager(x).sum().backward()
        compiled(x).sum().backward()
        torch.testing.assert_close(model[0].values.grad, eager[0].values.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("block", [4, 32])
def test_values_past_the_edge_are_ignored_even_if_not_finite(route, block):
    problem = random_problem(21, 37, 21, block, density=1.0)
    problem.values[-1, -1] = problem.values[-1, :, -1] = torch.nan
    assert_matches_dense(problem, on_device(problem))


@pytest.mark.parametrize("block", [1, 16, 64])
def test_bits_repeat(route, block):
    problem = random_problem(4096, 320, 576, block, dtype=torch.bfloat16)
    first = on_device(problem)
    for _ in range(3):
        torch.testing.assert_close(on_device(problem), first, rtol=0, atol=0)


@pytest.mark.parametrize("block", [4, 16, 64])
@sparse_route
def test_fp32_obeys_pytorchs_tf32_setting(route, block):
    problem = random_problem(272, 320, 576, block)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    for got, expected in zip(on_device(problem)[:3], problem.dense()[:3], strict=True):
        assert 1e-5 < (got - expected).norm() / expected.norm() < 5e-4
        assert abs((got * expected).sum() / expected.square().sum() - 1) < 5e-5  # truncating would lose 7e-4


@pytest.mark.parametrize("block", [1, 64])
def test_a_step_does_not_wait_for_the_gpu_once_its_forms_are_built(route, block):
    problem = random_problem(272, 320, 576, block, dtype=torch.bfloat16)
    tensors = (tensor.to(DEVICE) for tensor in (problem.x, problem.values, problem.bias, problem.grad))
    problem = Problem(Plan(problem.plan.positions.to(DEVICE), 320, 576, block), *tensors)
    problem.sparse()
    torch.cuda.set_sync_debug_mode("error")
    try:
        problem.sparse()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@sparse_route
def test_a_matrix_too_large_to_index_in_32_bits_works(route):
    size = 100_000
    plan = Plan(torch.tensor([5, 70_000 * size + 3, size * size - 1], device=DEVICE), size, size, 1)
    x = torch.arange(float(size), device=DEVICE).repeat(5, 1).requires_grad_()
    values = torch.tensor([2.0, 3.0, 4.0], device=DEVICE).view(3, 1, 1).requires_grad_()
    y = sparse_linear(x, values, None, plan)
    y.sum().backward()
    assert y[4, [0, 70_000, 99_999]].tolist() == [10, 9, 399_996]
    assert x.grad[4, [5, 3, 99_999, 0]].tolist() == [2, 3, 4, 0]
    assert values.grad.flatten().tolist() == [25, 15, 499_995]


@pytest.mark.parametrize("block", [1, 64])
def test_an_input_of_more_than_2_to_the_31_entries_works(block):
    rows, features = 2**15 + 64, 2**16
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB of GPU memory")
    plan = Plan(torch.tensor([features // block - 1], device=DEVICE), block, features, block)
    x = torch.zeros(rows, features, dtype=torch.bfloat16, device=DEVICE)
    x[-1, -1] = 3
    values = x.new_full(plan.values_shape, 2).requires_grad_()
    y = sparse_linear(x.requires_grad_(), values, None, plan)
    grad_x, grad_values = torch.autograd.grad(y.sum(), (x, values))
    assert y[-2:, 0].tolist() == [0, 6]
    assert grad_x[-1, [0, -1]].tolist() == [0, 2 * block]
    assert grad_values[0, 0, -1].item() == 3


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(("block", "dtype"), list(zip(SQUARES, itertools.cycle(DTYPES))), ids=str)
def test_growth_scores_are_those_of_rigl(block, dtype, pooling):
    problem = random_problem(70, 131, 77, block, dtype=dtype)
    scores = gpu.growth_scores(problem.x.to(DEVICE), problem.grad.to(DEVICE), block, pooling)
    torch.testing.assert_close(scores.cpu(), rigl_scores(problem, pooling), rtol=1e-5, atol=1e-4)
