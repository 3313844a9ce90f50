import copy
import pickle

import pytest
import torch
from torch import nn

from regrow import InputError, SparseConv2d

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernel(layer):
    """The layer's weights, placed one block at a time as the stored format says."""
    b, (height, width) = layer.block, layer.kernel_size
    per_tap = -(-layer.in_channels // b)
    dense = torch.zeros(layer.out_channels + b, layer.in_channels + b, height, width, dtype=layer.values.dtype)
    for position, block in zip(layer.positions.tolist(), layer.values, strict=True):
        row, tap, column = position // (height * width * per_tap), position // per_tap, position % per_tap
        dense[row * b : row * b + b, column * b : column * b + b, tap // width % height, tap % width] = block
    return dense[: layer.out_channels, : layer.in_channels]


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("shape", [(2, 6, 9, 8), (6, 9, 8)])
@pytest.mark.parametrize(
    "window",
    [(1,), (3, 2, 1), ((1, 3), (2, 1), (0, 2)), (3, 1, "valid", 2), ((2, 4), 1, "same"), ([4, 3], 1, "same", (3, 2))],
    ids=str,
)
def test_it_is_the_dense_convolution_of_its_weights(window, shape, block):
    layer, x = SparseConv2d(6, 7, *window, density=0.4, block=block), torch.randn(shape, requires_grad=True)
    parameters = {"weight": kernel(layer), "bias": layer.bias}
    got, expected = layer(x), torch.func.functional_call(nn.Conv2d(6, 7, *window), parameters, x)
    torch.testing.assert_close(got, expected)
    inputs, upstream = (x, layer.values, layer.bias), torch.randn_like(got)
    torch.testing.assert_close(
        torch.autograd.grad(got.relu_(), inputs, upstream), torch.autograd.grad(expected.relu_(), inputs, upstream)
    )


@pytest.mark.parametrize("block", [1, 4, 32])
def test_the_dense_weight_mask_and_count_agree_and_no_block_spans_two_taps(block):
    layer = SparseConv2d(3, 10, (3, 2), density=0.7, block=block, bias=False)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.randn(2, 3, 5, 5)).square().sum().backward()
    optimizer.step()
    assert layer.weight.shape == layer.mask().shape == (10, 3, 3, 2)
    assert torch.equal(layer.dense_weight(), kernel(layer))
    assert torch.equal(layer.mask(), kernel(layer) != 0)
    assert layer.nonzeros == kernel(layer).count_nonzero() == layer.values.count_nonzero()


def test_fresh_outputs_vary_as_a_dense_convolutions_do():
    layer, dense, x = SparseConv2d(64, 128, 3, density=0.04), nn.Conv2d(64, 128, 3), torch.randn(4, 64, 8, 8)
    assert layer.values.abs().max().item() == pytest.approx(5 / 24, rel=0.01)
    assert layer.bias.abs().max().item() == pytest.approx(1 / 24, rel=0.05)
    assert layer(x).std().item() == pytest.approx(dense(x).std().item(), rel=0.05)


def test_a_layer_is_made_from_a_mask():
    dense, x = nn.Conv2d(6, 8, 3, stride=2, padding=1), torch.randn(2, 6, 7, 7)
    mask = SparseConv2d(6, 8, 3, density=0.3, block=4).mask()
    layer = SparseConv2d.from_mask(mask, dense.weight, stride=2, padding=1, block=4, bias=dense.bias)
    dense.weight.data *= mask
    assert torch.equal(layer.mask(), mask)
    torch.testing.assert_close(layer(x), dense(x))


def test_the_window_may_be_changed_afterwards():
    layer, x = SparseConv2d(4, 4, 3, 2, 1, density=0.5), torch.randn(1, 4, 8, 8)
    layer(x)
    layer.stride, layer.padding, layer.dilation = 1, (2, 2), (2, 2)
    torch.testing.assert_close(layer(x), torch.conv2d(x, kernel(layer), layer.bias, 1, 2, 2))


def test_the_pattern_travels():
    layer, other = (SparseConv2d(5, 6, 3, padding="same", density=0.3) for _ in range(2))
    x = torch.randn(1, 5, 4, 4)
    expected, _ = layer(x), other(x)
    other.load_state_dict(layer.state_dict())
    for copied in other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(copied(x), expected)


def test_a_meta_layer_gives_shapes():
    layer = SparseConv2d(5, 6, 3, 2, density=0.3, device="meta")
    assert layer(torch.ones(2, 5, 9, 7, device="meta")).shape == (2, 6, 4, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SparseConv2d(0, 4, 3, density=0.5), "in_channels is 0"),
        (lambda: SparseConv2d(4, 4, (3, 3, 3), density=0.5), r"kernel_size is \(3, 3, 3\)"),
        (lambda: SparseConv2d(4, 4, 3, 0.1, density=0.5), "stride is 0.1"),
        (lambda: SparseConv2d(4, 4, 3, padding=-1, density=0.5), "padding is -1"),
        (lambda: SparseConv2d(4, 4, 3, padding="full", density=0.5), "'same', 'valid' or"),
        (lambda: SparseConv2d(4, 4, 3, 2, "same", density=0.5), "needs a stride of 1"),
        (lambda: SparseConv2d.from_mask(torch.ones(4, 4)), "height, width"),
        (lambda: SparseConv2d.from_mask(torch.eye(4)[..., None, None], block=4), "part of a 4 x 4 block"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
