"""The int8 layers, against integer arithmetic in NumPy."""

import numpy as np
import pytest
import torch
from torch import nn

import regrow
from regrow.sparse.gaps import as_gaps, from_gaps
from regrow.sparse.packing import pack, unpack
from regrow.sparse.pattern import Grid

BLOCKS = [None, 1, (4, 1), 4, 8, 64]


def in_int8(layer):
    if isinstance(layer, nn.Embedding):
        copy = nn.Embedding(*layer.weight.shape, device="meta")
    else:
        copy = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, device="meta")
    unpack(copy, pack(layer, [""]))
    return copy


def linear(inputs, outputs, block, density=0.2, bias=True):
    if block is None:
        return nn.Linear(inputs, outputs, bias)
    return regrow.SparseLinear(inputs, outputs, density, block=block, bias=bias)


def by_hand(layer, x):
    """Weights in 63 steps either way for each output, and each row of inputs in 254 steps that include 0."""
    weight, x, one = layer.weight.detach().numpy(), x.numpy(), np.float32(1)
    scales = np.abs(weight).max(1) / np.float32(63)
    integers = np.rint(weight / np.maximum(scales, 1e-38)[:, None]).astype(np.int64)
    low, high = np.minimum(x.min(1, keepdims=True), 0), np.maximum(x.max(1, keepdims=True), 0)
    step = (high - low + np.float32(1e-30)) / np.float32(254)
    zero = np.rint(-low * (one / step))
    levels = np.rint((x * (one / step)).astype(np.float64) + zero)
    assert 0 <= levels.min() <= levels.max() <= 255
    y = ((levels - zero).astype(np.int64) @ integers.T).astype(np.float32) * (step * scales)
    return torch.from_numpy(y if layer.bias is None else y + layer.bias.detach().numpy())


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_every_back_end_gives_the_same_bits_for_a_row_in_any_batch(backend, block):
    for inputs, outputs, density in (1, 1, 1), (7, 5, 0.9), (130, 67, 0.2), (700, 50, 0.02), (256, 128, 0.5):
        layer = linear(inputs, outputs, block, density, bias=inputs != 130)
        x = torch.randn(83, inputs) * torch.rand(83, 1) * 9
        x[3], x[4], x[5] = 0, x[4].abs(), -x[5].abs()
        int8, expected = in_int8(layer), by_hand(layer, x)
        for rows in 1, 2, 9, 17, 33, 49, 83:
            assert int8(x[:rows]).equal(expected[:rows]), (inputs, rows)
        assert all(int8(x[row]).equal(expected[row]) for row in (3, 4, 5))
        assert int8(x[:0]).shape == (0, outputs)


@pytest.mark.parametrize("block", BLOCKS[:4], ids=str)
def test_the_largest_products_do_not_saturate_on_any_threads(variant, block):
    layer = linear(2052, 260, block, density=0.9)
    for parameter in layer.parameters():
        nn.init.ones_(parameter)
    int8, threads = in_int8(layer), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for x in torch.ones(1, 2052), torch.ones(5, 2052), -torch.rand(150, 2052):
            assert int8(x).equal(by_hand(layer, x))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_and_no_other(backend, bad):
    int8, x = in_int8(linear(40, 12, 1)), torch.randn(20, 40)
    clean, x[7, 3] = int8(x), bad
    assert not int8(x)[7].isfinite().any()
    assert not int8(x[7]).isfinite().any()
    assert int8(x)[8:].equal(clean[8:])


def test_it_stays_near_the_float_layer_and_passes_gradients_on():
    layer, x = linear(300, 40, 4), torch.randn(2, 6, 300, requires_grad=True)
    int8 = in_int8(layer)
    ours, theirs = int8(x), layer(x)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    [ours], [theirs] = (torch.autograd.grad(y.sum(), x) for y in (ours, theirs))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    with pytest.raises(regrow.InputError, match="takes 300 features"):
        int8(torch.randn(2, 150))


def test_new_weights_take_effect_and_wider_ones_are_refused(variant):
    first, second, x = in_int8(linear(32, 8, None)), in_int8(linear(32, 8, None)), torch.randn(3, 32)
    first(x)
    first.load_state_dict(second.state_dict())
    assert first(x).equal(second(x))
    first.values[0, 0] = 64
    with pytest.raises(ValueError, match="outside -63 to 63"):
        first(x)


def test_an_embedding_has_eight_bits_and_checks_its_indices(backend):
    table, indices = nn.Embedding(30, 21), torch.randint(30, (4, 5))
    int8, scales = in_int8(table), table.weight.abs().amax(1, keepdim=True) / 127
    assert int8(indices.int()).equal(((table.weight / scales).round() * scales)[indices])
    for index in -1, 30:
        with pytest.raises(IndexError):
            int8(torch.tensor([index]))


def test_gaps_are_one_byte_for_a_block_unless_the_pattern_is_very_sparse():
    assert as_gaps(torch.tensor([0, 1, 5, 260, 516, 1100])).tolist() == [0, 0, 3, 254, 255, 0, 255, 255, 73]
    for size, dtype in (2**12, torch.uint8), (2**21, torch.int16), (2**36, torch.int32), (2**50, torch.int64):
        positions = torch.randint(size, (500,)).unique()
        gaps = as_gaps(positions)
        assert gaps.dtype == dtype
        assert from_gaps(gaps, Grid(size // 16, 16, 1), len(positions), "gaps").long().equal(positions)
    with pytest.raises(regrow.InputError, match="outside 0 to 15"):
        from_gaps(torch.tensor([3, 12], dtype=torch.uint8), Grid(4, 4, 1), 2, "gaps")
