"""A whole model that regrow 0.1 pickled names its classes by their import paths, which must therefore stay."""

from pathlib import Path

import torch

import regrow

# A convolution and two linear layers, one with blocks, saved after a forward pass with that pass's input and output.
PICKLE = Path(__file__).parents[1] / "data" / "format-1-model.pt"


def test_a_model_pickled_by_the_first_release_gives_its_outputs_and_trains():
    model, images, outputs = torch.load(PICKLE, weights_only=False)
    assert [type(model[i]) for i in (0, 2, 3)] == [regrow.SparseConv2d, regrow.SparseLinear, regrow.SparseLinear]
    torch.testing.assert_close(model(images), outputs)
    model(images).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
