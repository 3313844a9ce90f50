import json

import pytest
import torch
from torch import nn

from regrow import InputError, SparseConv2d, SparseLinear, sparsify
from regrow.sparse.stored import densify, describe, restore


def with_shared_layer():
    shared = nn.Linear(10, 10)
    return nn.Sequential(nn.Linear(6, 10, bias=False), shared, nn.Tanh(), shared)


def conv1d():
    return nn.Sequential(pytest.importorskip("transformers.pytorch_utils").Conv1D(nf=10, nx=6))


def convolutional():
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 6, 3, padding=2), nn.Conv2d(6, 5, (1, 2), stride=2))


@pytest.mark.parametrize("make", [with_shared_layer, conv1d, convolutional, lambda: nn.Linear(6, 10)])
def test_a_sparse_model_comes_back_sparse_or_dense(make):
    sparsify(model := make(), 0.5, block=4, init="fresh")
    descriptions, x = json.loads(json.dumps(describe(model))), torch.randn(3, 6)

    for device in ("cpu", "meta"):
        with torch.device(device):
            restore(again := make(), descriptions)
        again.load_state_dict(model.state_dict())
        assert torch.equal(again(x), model(x))
        assert describe(again) == descriptions

    (plain := make()).load_state_dict(densify(model.state_dict(), descriptions))
    torch.testing.assert_close(plain(x), model(x))


def test_the_stored_format():
    sparsify(model := with_shared_layer(), 0.5, block=4, exclude="0")
    sizes = {"out_features": 10, "in_features": 10, "block": 4, "blocks": 5}
    assert describe(model) == {"1": {"kind": "linear", **sizes, "transposed": False, "aliases": ["3"]}}
    sparsify(model := convolutional(), 0.5, block=4, exclude="1")
    sizes = {"out_channels": 5, "in_channels": 6, "kernel_size": [1, 2], "block": 4, "blocks": 4}
    assert describe(model) == {"2": {"kind": "conv2d", **sizes, "aliases": []}}


@pytest.mark.parametrize("kernel", [[3], [3, 0], "33", None, [3, 3.0]])
def test_a_damaged_kernel_size_is_refused(kernel):
    descriptions = {"": describe(SparseConv2d(4, 4, 3, density=0.5))[""] | {"kernel_size": kernel}}
    with pytest.raises(InputError, match="damaged"):
        restore(nn.Conv2d(4, 4, 3), descriptions)


def test_a_sparse_layer_takes_the_stored_density_and_keeps_its_parameter_if_it_has_it():
    stored, layer = SparseLinear(8, 8, density=0.5, block=4), SparseLinear(8, 8, density=0.1)
    restore(layer, describe(stored))
    values = layer.values
    restore(layer, describe(stored))
    layer.load_state_dict(stored.state_dict())
    assert layer.values is values
    assert torch.equal(layer.dense_weight(), stored.dense_weight())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (nn.ReLU(), "no linear layer or convolution"),
        (nn.Conv2d(4, 4, 1), r"model's is \[4, 4, 1, 1\]"),
        (nn.Linear(4, 5), r"model's is \[5, 4\]"),
    ],
)
def test_another_model_is_refused_unchanged(second, message):
    stored = nn.Sequential(SparseLinear(4, 4, density=0.5), SparseLinear(4, 4, density=0.5))
    with pytest.raises(InputError, match=f"'1' .*{message}"):
        restore(model := nn.Sequential(nn.Linear(4, 4), second), describe(stored))
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("change", [{"kind": "conv"}, {"blocks": 17}, {"blocks": 0}, {"block": "1"}, {"aliases": "ab"}])
def test_a_damaged_description_is_refused(change):
    layer = SparseLinear(4, 4, density=0.5)
    descriptions = {"": describe(layer)[""] | change}
    with pytest.raises(InputError, match="damaged"):
        restore(nn.Linear(4, 4), descriptions)
    with pytest.raises(InputError, match="damaged"):
        densify(layer.state_dict(), descriptions)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"positions": torch.tensor([1, 1]), "values": torch.ones(2, 1, 1)}, "repeated"),
        ({"positions": torch.tensor([1, 4]), "values": torch.ones(2, 1, 1)}, "outside"),
        ({"positions": torch.tensor([1, 2]), "values": torch.ones(2)}, "values has shape"),
        ({"values": torch.ones(2, 1, 1)}, "lack 'positions'"),
    ],
)
def test_damaged_tensors_are_not_densified(tensors, message):
    with pytest.raises(InputError, match=message):
        densify(tensors, describe(SparseLinear(2, 2, density=0.5)))
