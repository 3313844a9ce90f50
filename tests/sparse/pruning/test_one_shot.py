"""Wanda and SparseGPT on one layer, against the papers' formulas in float64."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import regrow
from regrow.sparse.pattern import block_shape

METHODS = ["wanda", "sparsegpt"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def correlated(rows, features):
    mixed = torch.randn(rows, 8) @ torch.randn(8, features) + torch.randn(rows, features)
    return (mixed * torch.randn(features).exp()).double()


def best_blocks(scores, block, count):
    sums = F.avg_pool2d(scores[None], block)[0]
    kept = sums >= sums.flatten().topk(count).values[-1]
    return kept.kron(torch.ones(block_shape(block), dtype=torch.bool))


def wanda(weight, inputs, density, block):
    down, across = block_shape(block)
    count = int(weight.shape[1] // across * density)
    scores = weight.abs() * inputs.norm(dim=0)
    return weight * torch.cat([best_blocks(rows, block, count) for rows in scores.split(down)])


def sparsegpt(weight, inputs, density, block):
    """As optimal brain surgeon steps, each with the inverse Hessian of the columns that are left. No Cholesky."""
    weight, hessian = weight.clone(), inputs.T @ inputs
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))
    first_rows = [hessian[column:, column:].inverse()[0] for column in range(len(hessian))]
    costs = torch.stack([row[0] for row in first_rows])
    for column, row in enumerate(first_rows):
        if column % 128 == 0:
            scores = (weight**2 / costs)[:, column : column + 128]
            kept = best_blocks(scores, block, int(scores.numel() // math.prod(block_shape(block)) * density))
        weight[:, column:] -= torch.outer(weight[:, column] * ~kept[:, column % 128], row / row[0])
    return weight


REFERENCES = {"wanda": wanda, "sparsegpt": sparsegpt}


@pytest.mark.parametrize("block", [1, (4, 1), 4])
@pytest.mark.parametrize("method", METHODS)
def test_a_linear_layer_gets_the_weights_of_the_paper(method, block):
    layer, inputs = nn.Linear(160, 12).double(), correlated(300, 160)
    expected = REFERENCES[method](layer.weight.detach(), inputs, 0.25, block)
    regrow.sparsify(layer, 0.25, block=block, init=method, calibration=inputs.view(30, 10, 160).split(7))
    torch.testing.assert_close(layer.dense_weight(), expected)
    assert layer.nonzeros == 160 * 12 // 4


@pytest.mark.parametrize("block", [1, (4, 1), 4])
@pytest.mark.parametrize("method", METHODS)
def test_a_convolution_is_pruned_as_a_linear_layer_on_its_windows(method, block):
    layer = nn.Conv2d(8, 4, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)).double()
    images = correlated(5 * 7 * 6, 8).view(5, 7, 6, 8).permute(0, 3, 1, 2)
    padded = F.pad(images, (0, 0, 1, 1))
    corners = [(top, left) for top in (0, 2, 4, 6) for left in range(4)]
    windows = torch.cat([padded[:, :, top : top + 3, left : left + 3 : 2] for top, left in corners])

    def by_tap(tensor):
        return tensor.detach().permute(0, 2, 3, 1).flatten(1)

    expected = REFERENCES[method](by_tap(layer.weight), by_tap(windows), 0.5, block)
    regrow.sparsify(layer, 0.5, block=block, init=method, calibration=[images[:4], images[4]])
    torch.testing.assert_close(by_tap(layer.dense_weight()), expected)


@pytest.mark.parametrize("block", [1, (4, 1), 4])
def test_sparsegpt_beats_wanda_which_beats_magnitude_on_new_inputs(block):
    dense, (seen, new) = nn.Linear(203, 61), correlated(2000, 203).float().chunk(2)
    errors, sizes = [], set()
    for init, calibration in ("sparsegpt", [seen]), ("wanda", [seen]), ("magnitude", None):
        layer = copy.deepcopy(dense)
        regrow.sparsify(layer, 0.37, block=block, init=init, calibration=calibration)
        errors.append((layer(new) - dense(new)).square().mean().item())
        sizes.add(len(layer.positions))
    assert errors[0] < 0.8 * errors[1] < 0.64 * errors[2]
    assert len(sizes) == 1


@pytest.mark.parametrize("method", METHODS)
def test_dead_inputs_go_first_however_large_their_weights(method):
    layer, inputs = nn.Linear(8, 6), torch.randn(3, 8)  # so few rows that the Hessian is singular anyway
    inputs[:, ::2] = 0
    layer.weight.data[:, ::2] *= 1000
    expected = layer(inputs)
    regrow.sparsify(layer, 0.5, init=method, calibration=[inputs])
    assert not layer.mask()[:, ::2].any()
    torch.testing.assert_close(layer(inputs), expected)


def test_sparsegpt_moves_a_cut_weight_onto_a_copy_of_its_input():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 3.0]])
    regrow.sparsify(layer, 0.5, init="sparsegpt", calibration=[torch.randn(9, 1).expand(9, 2)])
    torch.testing.assert_close(layer.dense_weight(), torch.tensor([[0, 3 + 1 / 1.01]]))


@pytest.mark.parametrize("block", [1, (4, 1), 4])
@pytest.mark.parametrize("method", METHODS)
def test_a_sparse_layer_keeps_some_of_its_own_connections_and_its_optimiser(method, block):
    layer, inputs = regrow.SparseLinear(150, 22, 0.5, block=block), correlated(400, 150).float()
    optimizer = torch.optim.Adam(layer.parameters())
    layer(inputs).sum().backward()
    optimizer.step()
    before, output, dense = layer.mask(), layer(inputs), copy.deepcopy(layer)
    moments = dict(zip(layer.positions.tolist(), optimizer.state[layer.values]["exp_avg"], strict=True))
    by_magnitude = copy.deepcopy(layer)
    regrow.sparsify(by_magnitude, 0.2)
    regrow.densify(dense)
    regrow.sparsify(dense, 0.2, block=block, init=method, calibration=[inputs])

    regrow.sparsify(layer, 0.2, init=method, calibration=[inputs])
    assert len(layer.positions) == len(by_magnitude.positions)
    assert not (layer.mask() & ~before).any()
    torch.testing.assert_close(layer.dense_weight(), dense.dense_weight())
    assert (layer(inputs) - output).norm() < (by_magnitude(inputs) - output).norm()
    expected = torch.stack([moments[position] for position in layer.positions.tolist()])
    assert torch.equal(optimizer.state[layer.values]["exp_avg"], expected)


@pytest.mark.parametrize("method", METHODS)
def test_a_16_bit_layer_is_pruned_in_fp32_even_under_autocast(method):
    narrow, inputs = nn.Linear(160, 8).bfloat16(), correlated(200, 160).bfloat16()
    wide = copy.deepcopy(narrow).float()
    regrow.sparsify(wide, 0.5, init=method, calibration=[inputs.float()])
    with torch.autocast("cpu", torch.bfloat16):
        regrow.sparsify(narrow, 0.5, init=method, calibration=[inputs])
    assert torch.equal(narrow.dense_weight(), wide.dense_weight().bfloat16())
