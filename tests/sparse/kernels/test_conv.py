import math
import random

import pytest
import torch
import torch.nn.functional as F
from kernel_problems import assert_same_bits_on_any_threads, dense_weight
from torch.utils.flop_counter import FlopCounterMode

from regrow import InputError
from regrow.sparse.kernels import Plan, conv, cpu
from regrow.sparse.kernels.conv import Geometry, sparse_conv2d
from regrow.sparse.pattern import block_shape

GEOMETRIES = {
    "3x3": Geometry(19, (3, 3), (1, 1), (1, 1, 1, 1), (1, 1)),
    "1x1": Geometry(32, (1, 1), (1, 1), (0, 0, 0, 0), (1, 1)),
    "1x1 strided": Geometry(5, (1, 1), (2, 2), (0, 0, 0, 0), (1, 1)),
    "stem": Geometry(3, (7, 7), (2, 2), (3, 3, 3, 3), (1, 1)),
    "uneven": Geometry(6, (2, 4), (1, 1), (1, 2, 0, 1), (1, 1)),
    "everything": Geometry(9, (3, 2), (2, 3), (4, 4, 1, 1), (2, 3)),
    "pixels left over": Geometry(4, (2, 2), (4, 4), (0, 0, 0, 0), (1, 1)),
}
FORMATS = [torch.contiguous_format, torch.channels_last]
dense_is_faster = conv._dense_is_faster


@pytest.fixture(autouse=True)
def _never_dense(monkeypatch):
    """Most of these layers are so small that they would not reach the vector kernels."""
    monkeypatch.setattr(conv, "_dense_is_faster", lambda *_: False)


def problem(geometry, block, dtype=torch.float32, images=(2, 9, 11), out_channels=21, density=0.3):
    """A plan, and the input, values and bias. Values past the edge are not zero, and must not count."""
    generator = torch.Generator().manual_seed(0)
    down, across = block_shape(block)
    columns = math.prod(geometry.kernel) * -(-geometry.in_channels // across)
    kept = torch.rand(-(-out_channels // down) * columns, generator=generator) < density
    kept[-1] = True
    plan = Plan(kept.nonzero().flatten().int(), out_channels, columns * across, block)
    shapes = (images[0], geometry.in_channels, *images[1:]), plan.values_shape, (out_channels,)
    return plan, [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def dense_conv2d(x, values, bias, plan, geometry):
    weight = dense_weight(values, plan).unflatten(1, (*geometry.kernel, -1)).permute(0, 3, 1, 2)
    weight = weight[:, : geometry.in_channels]
    return F.conv2d(F.pad(x, geometry.padding), weight, bias, geometry.stride, 0, geometry.dilation)


def assert_matches_dense(plan, leaves, geometry, **tolerance):
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    y, expected = sparse_conv2d(*leaves, plan, geometry), dense_conv2d(*exact, plan, geometry)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    results = y, *torch.autograd.grad(y, leaves, grad)
    for got, wanted in zip(results, (expected, *torch.autograd.grad(expected, exact, grad.double())), strict=True):
        assert got.dtype == leaves[0].dtype
        torch.testing.assert_close(got.double(), wanted, **{"rtol": 1e-5, "atol": 3e-4} | tolerance)
    return results


@pytest.mark.parametrize("block", [1, (4, 1), 4, 8, 16, 32, 64])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_the_output_and_gradients_are_those_of_the_dense_convolution(name, block, backend):
    assert_matches_dense(*problem(GEOMETRIES[name], block), GEOMETRIES[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_agree_to_their_rounding(dtype, backend):
    eps = torch.finfo(dtype).eps
    assert_matches_dense(*problem(GEOMETRIES["3x3"], 4, dtype), GEOMETRIES["3x3"], rtol=eps, atol=max(30 * eps, 1e-12))


@pytest.mark.parametrize("images", [(0, 4, 4), (1, 1, 1), (70, 2, 1), (1, 3, 70)])
def test_awkward_batches_work(images, backend):
    assert_matches_dense(*problem(GEOMETRIES["3x3"], 4, images=images), GEOMETRIES["3x3"])


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("form", FORMATS)
def test_the_memory_format_follows_the_input(name, form, backend):
    plan, (x, values, bias) = problem(GEOMETRIES[name], 1)
    y, grad_x, *_ = assert_matches_dense(plan, [x.contiguous(memory_format=form), values, bias], GEOMETRIES[name])
    assert y.is_contiguous(memory_format=form)
    assert grad_x.is_contiguous(memory_format=form)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize("name", ["3x3", "1x1", "everything"])
@pytest.mark.parametrize("images", [(1, 101, 150), (45, 9, 11)], ids=["large", "many"])
def test_images_that_are_cut_up_or_taken_together_match_dense(images, name, block, form, variant):
    plan, (x, values, bias) = problem(GEOMETRIES[name], block, images=images)
    assert_matches_dense(plan, [x.contiguous(memory_format=form), values, bias], GEOMETRIES[name], atol=1e-3)


@pytest.mark.parametrize(("block", "density"), [(1, 0.1), (1, 0.9), (4, 0.1), (16, 0.3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_that_span_panels_and_runs_match_dense(block, density, dtype, variant):
    geometry = GEOMETRIES["3x3"]._replace(in_channels=203)
    plan, leaves = problem(geometry, block, dtype, (2, 7, 6), out_channels=250, density=density)
    assert_matches_dense(plan, leaves, geometry, rtol=max(torch.finfo(dtype).eps, 1e-5))


def test_random_geometries_match_dense(variant):
    draw = random.Random(0)

    def pair(most):
        return draw.randint(1, most), draw.randint(1, most)

    for _ in range(40):
        left, top = (size - 1 for size in pair(5))
        padding = left, left + draw.randint(0, 1), top, top + draw.randint(0, 1)
        geometry = Geometry(draw.randint(1, 20), pair(3), pair(3), padding, pair(3))
        images = draw.randint(1, 3), *(reach + draw.randint(0, 12) for reach in geometry.reach)
        plan, (x, values, bias) = problem(geometry, draw.choice([1, 4, 8, 16, 32]), images=images)
        assert_matches_dense(plan, [x.contiguous(memory_format=draw.choice(FORMATS)), values, bias], geometry)


@pytest.mark.parametrize("name", ["3x3", "1x1"])
@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_each_gradient_can_be_asked_for_alone(name, wanted, variant):
    plan, leaves = problem(geometry := GEOMETRIES[name], 4)
    expected = torch.autograd.grad(dense_conv2d(*leaves, plan, geometry).sum(), leaves[wanted])
    leaves = [leaf.detach().requires_grad_(i == wanted) for i, leaf in enumerate(leaves)]
    got = torch.autograd.grad(sparse_conv2d(*leaves, plan, geometry).sum(), leaves[wanted])
    torch.testing.assert_close(got, expected, rtol=0, atol=3e-4)


def test_values_in_the_padding_of_a_tap_are_ignored_even_if_not_finite(variant):
    plan, (x, values, bias) = problem(geometry := GEOMETRIES["3x3"], 16, density=1.0)
    (reached,) = torch.autograd.grad(dense_conv2d(x, values, bias, plan, geometry).sum(), values)
    assert_matches_dense(
        plan, [x, values.detach().masked_fill(reached == 0, torch.nan).requires_grad_(), bias], geometry
    )


@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize("images", [(1, 5, 5), (1, 40, 41), (13, 9, 11)])
def test_the_bits_do_not_depend_on_the_thread_count(images, block, variant):
    geometry = GEOMETRIES["3x3"]._replace(in_channels=48)
    plan, leaves = problem(geometry, block, images=images, out_channels=260)

    def compute():
        y = sparse_conv2d(*leaves, plan, geometry)
        return y, *torch.autograd.grad(y, leaves, y)

    assert_same_bits_on_any_threads(compute)


@pytest.mark.parametrize(
    ("channels", "density", "dtype", "expanded"),
    [
        (64, 0.1, torch.float32, False),
        (64, 0.9, torch.float32, True),
        (3, 0.1, torch.float32, True),
        (64, 0.9, torch.bfloat16, False),
    ],
)
def test_a_dense_or_narrow_layer_runs_as_a_dense_convolution(channels, density, dtype, expanded, variant, monkeypatch):
    monkeypatch.setattr(conv, "_dense_is_faster", dense_is_faster)
    geometry = GEOMETRIES["3x3"]._replace(in_channels=channels)
    plan, leaves = problem(geometry, 1, dtype, density=density)
    assert_matches_dense(plan, leaves, geometry, rtol=max(torch.finfo(dtype).eps, 1e-5))
    assert (variant not in plan.forms) == expanded


def assert_poison_reaches_only_its_connections(geometry, block, images=(2, 9, 11), out_channels=21, device="cpu"):
    plan, (x, values, bias) = problem(geometry, block, images=images, out_channels=out_channels, density=0.15)
    clean = dense_conv2d(x, values, bias, plan, geometry)
    grad = torch.randn(clean.shape, generator=torch.Generator().manual_seed(1))
    bad_x, bad_grad = torch.zeros_like(x, requires_grad=True), torch.zeros_like(grad)
    bad_x.data[-1, -1, :2, 4:6] = bad_grad[-1, -1, 1, 1] = 1
    reached = dense_conv2d(bad_x, torch.ones_like(values), None, plan, geometry)
    expected = [
        clean.masked_fill(reached > 0, torch.nan),
        torch.autograd.grad(clean, x, grad)[0].masked_fill(
            torch.autograd.grad(reached, bad_x, bad_grad)[0] > 0, torch.nan
        ),
    ]

    x, values, bias = (each.to(device) for each in (x.masked_fill(bad_x > 0, torch.nan), values, bias))
    plan = Plan(plan.positions.to(device), plan.out_features, plan.in_features, block)
    y = sparse_conv2d(x, values, bias, plan, geometry)
    (grad_x,) = torch.autograd.grad(y, x, grad.masked_fill(bad_grad > 0, torch.nan).to(device))
    assert grad_x.isnan().any()
    torch.testing.assert_close([y.cpu(), grad_x.cpu()], expected, rtol=1e-5, atol=3e-4, equal_nan=True)


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("name", ["3x3", "stem", "uneven", "everything"])
def test_the_dense_path_keeps_a_nan_to_what_it_is_connected_to(name, block, backend, monkeypatch):
    monkeypatch.setattr(conv, "_dense_is_faster", lambda *_: True)
    assert_poison_reaches_only_its_connections(GEOMETRIES[name], block)


@pytest.mark.parametrize("change", [{"input": 8}, {"output": 10}, {"kernel": 2}, {"stride": 0}, {"padding": -1}])
def test_the_kernels_refuse_a_geometry_that_is_not_that_of_their_arrays(change, variant):
    plan, leaves = problem(GEOMETRIES["3x3"], 4, images=(2, 9, 9))
    axis = cpu.Axis(input=9, output=9, kernel=3, stride=1, dilation=1, padding=1)
    with pytest.raises(ValueError, match=r"size|pattern"):
        cpu.convolve(*leaves, torch.empty(2, 21, 9, 9), plan, (axis, axis._replace(**change)))


def test_a_strided_view_is_taken(backend):
    plan, (x, values, bias) = problem(GEOMETRIES["3x3"], 4)
    assert_matches_dense(plan, [x.mT[:, :, ::2], values, bias], GEOMETRIES["3x3"])


def test_second_derivatives_are_right():
    geometry = Geometry(3, (2, 2), (2, 1), (0, 1, 1, 1), (1, 1))
    plan, leaves = problem(geometry, 1, torch.float64, images=(1, 3, 2), out_channels=2)
    assert torch.autograd.gradgradcheck(lambda *leaves: sparse_conv2d(*leaves, plan, geometry), leaves)


def test_autocast_gives_the_dtype_of_a_dense_convolution_and_fp32_gradients():
    plan, leaves = problem(geometry := GEOMETRIES["3x3"], 4)
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = sparse_conv2d(*leaves, plan, geometry), dense_conv2d(*leaves, plan, geometry)
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.1)
    assert {grad.dtype for grad in torch.autograd.grad(y.sum(), leaves)} == {torch.float32}


@pytest.mark.parametrize("form", FORMATS)
def test_the_operators_keep_pytorchs_rules_and_their_fakes_agree(form):
    plan, leaves = problem(geometry := GEOMETRIES["everything"], 4)
    x, values, bias = (leaf.detach() for leaf in leaves)
    x, checks = x.contiguous(memory_format=form), ("test_schema", "test_faketensor")
    arguments = x, values, bias, plan.pattern_id, plan.out_features, *geometry
    torch.library.opcheck(conv.forward, arguments, test_utils=checks)
    arguments = conv.forward(*arguments), x, values, plan.pattern_id, [True, True, True], *geometry
    torch.library.opcheck(conv.backward, arguments, test_utils=checks)


@pytest.mark.parametrize(("input_gradient", "passes"), [(True, 3), (False, 2)])
def test_flops_are_counted_by_the_non_zeros(input_gradient, passes):
    plan, (x, values, bias) = problem(geometry := GEOMETRIES["stem"], 1)
    with FlopCounterMode(display=False) as counter:
        sparse_conv2d(x.requires_grad_(input_gradient), values, bias, plan, geometry).sum().backward()
    assert counter.get_total_flops() == passes * 2 * (2 * 5 * 6) * len(values)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 4, 8, 8), r"needs \[batch, 9, height, width\]"),
        (torch.ones(9, 8), r"shape \[9, 8\]"),
        (torch.ones(1, 9, 2, 8), r"spans \[5, 4\] got images of \[2, 8\]"),
        (torch.ones(1, 9, 8, 8).double(), "float64"),
    ],
)
def test_an_input_that_does_not_fit_is_explained(x, message):
    plan, (_, values, bias) = problem(geometry := GEOMETRIES["everything"], 4)
    with pytest.raises(InputError, match=message):
        sparse_conv2d(x, values, bias, plan, geometry)
