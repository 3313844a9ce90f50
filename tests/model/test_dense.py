import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import regrow
from regrow.model import dense
from regrow.model.logits import LazyLogits
from regrow.sparse.kernels import dense as library

pytestmark = pytest.mark.skipif(not library.HAS_ONEDNN, reason="this PyTorch has no oneDNN")


class OneDnnCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += "_linear_pointwise" in str(operation)
        return operation(*args, **kwargs or {})


@pytest.fixture(params=[True, False], ids=["AMD with AVX-512", "other"])
def prefers(request, monkeypatch):
    monkeypatch.setattr(library, "PREFERS_ONEDNN", request.param)
    return request.param


def assert_like_float64(ours, plain, tensors, calls):
    with OneDnnCalls() as seen:
        value = ours()
        found = value, *torch.autograd.grad(value.square().sum(), tensors)
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    value = plain(*wide)
    for got, expected in zip(found, (value, *torch.autograd.grad(value.square().sum(), wide)), strict=True):
        assert (got - expected).norm() <= 1e-5 * expected.norm()
    assert seen.count == calls


@pytest.mark.parametrize(("rows", "large"), [(131, True), (2, False)])
def test_a_large_layer_goes_through_the_processors_library(prefers, rows, large):
    layer, x = nn.Linear(190, 270), torch.randn(190, rows).T.requires_grad_()
    assert_like_float64(lambda: dense.linear(layer, x), F.linear, [x, *layer.parameters()], 3 * prefers * large)


def test_so_does_each_chunk_of_the_vocabulary(prefers):
    features, weight, bias = (torch.randn(shape).requires_grad_() for shape in ((150, 64), (1001, 64), (1001,)))
    targets = torch.randint(1001, (150,))
    assert_like_float64(
        lambda: LazyLogits(features, weight, torch.float32, 2, bias).cross_entropy(targets),
        lambda *wide: F.cross_entropy(F.linear(*wide), targets),
        [features, weight, bias],
        6 * prefers,
    )


def test_and_the_gradient_by_which_rigl_grows(prefers):
    layer, x = regrow.SparseLinear(190, 270, 0.1), torch.randn(131, 190)
    unused = ~layer.mask()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    regrower = regrow.Regrower(layer, optimizer, total_steps=100, method="rigl", every=1)
    with OneDnnCalls() as seen:
        y = layer(x)
        y.square().sum().backward()
        optimizer.step()
        regrower.step()
    scores, used = (y.double().T @ x.double()).abs(), layer.mask()
    assert scores[unused & used].min() > scores[unused & ~used].max()
    assert bool(seen.count) == prefers


def test_hooks_and_autocast_still_apply(prefers):
    layer, x = nn.Linear(256, 256), torch.randn(64, 256)
    with torch.autocast("cpu", torch.bfloat16):
        assert dense.linear(layer, x).dtype == torch.bfloat16
    layer.register_forward_hook(lambda *_: "hooked")
    assert dense.linear(layer, x) == "hooked"
