"""The Triton kernels under Triton's interpreter, against dense float64. Not in bf16, whose `tl.dot` it gets wrong."""

import math
from dataclasses import replace
from functools import partial
from itertools import count, product
from unittest import mock

import pytest
import torch
import triton_workers
from kernel_problems import LONG_SIDES, assert_matches_dense, random_problem
from rigl_scores import rigl_scores

from regrow import Regrower, SparseLinear
from regrow.sparse.kernels import Plan, gpu, reference
from regrow.sparse.kernels.gpu import table
from regrow.sparse.pattern import BLOCKS, SQUARES, block_shape
from regrow.sparse.regrowth.rules import POOLINGS
from tests.sparse.kernels import test_arithmetic as cpu_cases
from tests.sparse.kernels import test_conv as conv_cases

pytest.importorskip("triton")

DTYPES = [torch.float32, torch.float16]
ONE_OF_EACH_KIND = [1, 4, 32]  # gathered, padded for `tl.dot`, and whole
# For sides of 70,000 and more, which are there for the size of their indices and would take thousands of programs.
WIDE_TILES = {"GATHER_TARGETS": 256, "COPY": table.COPY._replace(rows=16, features=2048)}
every_kernel = pytest.mark.parametrize(
    ("backend", "block"), [*product(["sparse"], ONE_OF_EACH_KIND), ("expanded", 32)], indirect=["backend"]
)
sparse_route = pytest.mark.parametrize("backend", ["sparse"], indirect=True)
expanded_route = pytest.mark.parametrize("backend", ["expanded"], indirect=True)


@pytest.fixture(scope="module")
def interpret():
    def call(function, *arguments, **settings):
        arguments = [each.detach() if isinstance(each, torch.Tensor) else each for each in arguments]
        return process.submit(triton_workers.call, function, arguments, **settings).result()

    with triton_workers.interpreter() as process:
        yield call


@pytest.fixture
def settings():
    """What a test changes in the table."""
    return {}


@pytest.fixture(params=["sparse", "expanded"])
def backend(request, interpret, settings, use_backend, monkeypatch):
    """Puts the interpreted kernels, held to one route, in the place of the reference back end."""
    calls = []

    def stand_in(function):
        def call(*arguments):
            calls.append(function)
            return interpret(function, *arguments, expands=request.param == "expanded", **settings)

        return call

    use_backend("reference")
    for function in "forward", "backward":
        monkeypatch.setattr(reference, function, stand_in(function))
    yield "reference"
    assert calls, "no Triton kernel ran"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", BLOCKS)
def test_a_layer_with_ragged_edges_matches_dense(backend, block, dtype):
    down, across = block_shape(block)
    assert_matches_dense(random_problem(19, 2 * down + 3, 5 * across + 37, block, 0.5, dtype))


@sparse_route
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_aligned_rows_are_read_in_place(backend, dtype):
    assert_matches_dense(random_problem(261, 48, 176, 32, 0.8, dtype))


@pytest.mark.parametrize("block", ONE_OF_EACH_KIND)
def test_strided_and_expanded_tensors_with_leading_dimensions_are_taken(backend, block):
    problem = random_problem(6, 16, 48, block)
    problem.x = torch.cat([problem.x, problem.x], 1)[:, 1:49].unflatten(0, (2, 3))
    problem.values = problem.values.mT
    problem.bias = problem.bias.repeat(2)[::2]
    problem.grad = problem.grad[:1].expand(2, 3, 16)
    assert_matches_dense(problem)


def test_no_rows_and_no_blocks_are_taken(backend):
    assert_matches_dense(random_problem(0, 20, 30, 4))
    cpu_cases.test_a_pattern_without_blocks_leaves_the_bias(backend, 4, 9)


@sparse_route
@pytest.mark.parametrize("block", ONE_OF_EACH_KIND)
def test_a_small_layer_shares_its_rows_among_programs(backend, block):
    assert_matches_dense(random_problem(1100, 5, 7, block, dtype=torch.float16))


@expanded_route
@pytest.mark.parametrize("settings", [{"PANEL_ENTRIES": 200}])
@pytest.mark.parametrize("block", ONE_OF_EACH_KIND)
def test_expansion_goes_a_panel_at_a_time(backend, block):
    assert_matches_dense(random_problem(5, 35, 37, block))


@expanded_route
@pytest.mark.parametrize("block", [1, 4])
def test_the_zeros_of_an_expansion_do_not_spread_an_infinity(backend, block):
    plan = Plan(torch.tensor([0, 3]), 2 * block, 2 * block, block)  # two blocks on the diagonal
    problem = replace(random_problem(20, 2 * block, 2 * block, block), plan=plan, values=torch.ones(2, block, block))
    clean = problem.sparse()
    problem.x[17, -1] = problem.grad[17, -1] = torch.inf
    for got, expected in zip(problem.sparse()[:2], clean[:2], strict=True):
        expected[17, block:] = torch.inf
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("name", "block"), [("uneven", 1), ("everything", 4)])
def test_the_zeros_of_a_convolution_do_not_spread_a_nan(interpret, use_backend, monkeypatch, name, block):
    def repair(x, values, bias, y, *rest, transposed):
        shared = y.detach().clone().share_memory_()
        interpret("repair_convolution", x, values, bias, shared, *rest, transposed)
        y.copy_(shared)

    use_backend("reference")
    monkeypatch.setattr(gpu, "takes", lambda tensor: True)
    monkeypatch.setattr(gpu, "repair_convolution", repair)
    conv_cases.assert_poison_reaches_only_its_connections(conv_cases.GEOMETRIES[name], block, (2, 6, 7), out_channels=6)


@sparse_route
@pytest.mark.parametrize("settings", [{"dot_precision": "tf32"}])
def test_tf32_rounds_its_operands_to_the_nearest(backend, interpret, settings):
    """The interpreter multiplies in fp32, so its result shows what it was given."""

    def nearest(tensor):
        fraction, exponent = tensor.double().frexp()
        return (fraction.sign() * (fraction.abs() * 2**11 + 0.5).floor() / 2**11).ldexp(exponent).float()

    problem = random_problem(19, 20, 37, 16, 0.5)
    rounded = replace(problem, **{name: nearest(getattr(problem, name)) for name in ("x", "values", "grad")})
    scores = interpret("growth_scores", problem.x, problem.grad, 16, "max", **settings)
    results = zip([*problem.sparse()[:3], scores], [*rounded.dense()[:3], rigl_scores(rounded, "max")], strict=True)
    for got, expected in results:
        assert (got - expected).norm() / expected.norm() < 2e-6  # unrounded, it is 3e-4

    problem.x.view(torch.int32)[0] = 0x7FFF_FFFF  # the NaN that a GPU makes
    assert problem.sparse()[0][0].isnan().any()


@pytest.mark.parametrize("block", [8, 32])
def test_values_past_the_edge_are_ignored(backend, block):
    cpu_cases.test_values_past_the_edge_are_ignored_even_if_not_finite(backend, block, 3)


@pytest.mark.parametrize(("block", "pooling"), list(product(SQUARES, POOLINGS)))
def test_growth_scores_are_those_of_rigl(interpret, block, pooling):
    dtype = DTYPES[(BLOCKS.index(block) + POOLINGS.index(pooling)) % 2]  # each block and each pooling meets both
    problem = random_problem(70, 131, 77, block, dtype=dtype)
    expected = rigl_scores(problem, pooling)
    scores = interpret("growth_scores", problem.x, problem.grad, block, pooling)
    torch.testing.assert_close(scores, expected, rtol=1e-5, atol=1e-4)


def test_a_panel_of_the_gradients_gives_that_panel_of_the_scores(interpret):
    problem = random_problem(9, 131, 77, 8)
    whole = interpret("growth_scores", problem.x, problem.grad, 8, "avg")
    torch.testing.assert_close(interpret("growth_scores", problem.x, problem.grad[:, 40:], 8, "avg"), whole[5:])


def test_rigl_grows_the_same_blocks_of_a_large_layer_through_the_kernel(interpret, monkeypatch):
    def pattern_after_regrowth():
        torch.manual_seed(0)
        layer = SparseLinear(23, 18, density=0.3, block=4)
        before, optimizer = layer.positions.clone(), torch.optim.SGD(layer.parameters(), lr=0.0)
        regrower = Regrower(layer, optimizer, total_steps=100, every=1, ratio=0.5)
        for _ in range(2):
            layer(torch.randn(2, 3, 23)).square().sum().backward()
        optimizer.step()
        regrower.step()
        assert not layer.positions.equal(before)
        return layer.positions

    expected, kernel = pattern_after_regrowth(), mock.Mock(side_effect=partial(interpret, "growth_scores"))
    monkeypatch.setattr("regrow.sparse.regrowth.gradients._FOLD_LIMIT", 0)
    monkeypatch.setattr(gpu, "takes", lambda tensor: True)
    monkeypatch.setattr("regrow.sparse.kernels.gpu.growth_scores", kernel)
    assert pattern_after_regrowth().equal(expected)
    assert kernel.called


def test_no_rows_give_scores_of_zero(interpret):
    assert interpret("growth_scores", torch.ones(0, 5), torch.ones(0, 3), 4, "sum").tolist() == [[0, 0]]


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_non_finite_gradient_gives_non_finite_scores(interpret, pooling, poison):
    problem = random_problem(3, 10, 10, 4)
    problem.x[1, 5] = poison
    scores = interpret("growth_scores", problem.x, problem.grad, 4, pooling)
    assert scores.isfinite().tolist() == [[True, False, True]] * 3


@pytest.fixture
def thin_out(monkeypatch):
    """Has a CPU case check only every `nth` of the problems that it loops over."""

    def thin_out(nth):
        turns = count()

        def check(problem):
            if next(turns) % nth == 0:
                assert_matches_dense(problem)

        monkeypatch.setattr(cpu_cases, "assert_matches_dense", check)

    return thin_out


@pytest.mark.slow
class TestTheCasesOfTheCpuKernels:
    """The interpreter takes milliseconds for each step of each program, so a kernel gets them at few block sizes."""

    @pytest.mark.parametrize("block", ONE_OF_EACH_KIND)
    @pytest.mark.parametrize(
        ("name", "rows", "poison"), [("x", 21, math.nan), ("values", 2, math.inf), ("grad", 2, math.inf)]
    )
    def test_non_finite_numbers(self, backend, block, rows, poison, name):
        cpu_cases.test_a_non_finite_number_reaches_only_what_it_is_connected_to(
            backend, block, (101, 37), 0.3, rows, poison, name
        )

    @every_kernel
    def test_fp16_sums(self, backend, block, thin_out):
        thin_out(2)  # the narrow tiling and the whole one
        cpu_cases.test_16_bit_tensors_are_summed_in_float32(backend, block, torch.float16)

    @every_kernel
    def test_sizes(self, backend, block, thin_out):
        thin_out(4)  # of five shapes for each number of rows, so every shape and every number still comes
        cpu_cases.test_every_size_of_tile_and_edge_matches_dense(backend, block)

    def test_subsets_of_the_gradients(self, backend):
        cpu_cases.test_any_subset_of_the_gradients_can_be_asked_for(backend, 16, (131, 77), 0.3, 70)

    @pytest.mark.parametrize(
        ("backend", "block"), [("sparse", 1), ("sparse", 64), ("expanded", 64)], indirect=["backend"]
    )
    @pytest.mark.parametrize(("rows", "out_features", "in_features", "density"), LONG_SIDES)
    def test_long_sides(self, backend, settings, block, rows, out_features, in_features, density):
        settings.update(WIDE_TILES if in_features > 2**16 else {})
        assert_matches_dense(random_problem(rows, out_features, in_features, block, density))

    @sparse_route
    def test_fp16_rounding(self, backend):
        cpu_cases.test_every_16_bit_number_is_read_and_rounded_as_pytorch_does(backend, torch.float16, 256)

    @sparse_route
    @pytest.mark.parametrize("settings", [WIDE_TILES], ids=["wide"])
    def test_positions_in_64_bits(self, backend):
        cpu_cases.test_a_matrix_too_large_to_hold_or_to_index_in_32_bits_works(backend)
