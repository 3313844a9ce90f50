"""The kernels in the place of PyTorch's functions, against their definitions and PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

from regrow.model.hub.bert_blocks import Encoded, encoder_blocks
from regrow.model.kernels.functions import native_functions
from regrow.sparse.kernels import cpu

pytestmark = pytest.mark.skipif(not cpu.VARIANTS, reason="the kernels are not built")


def dropped(x, share, seed=0, training=True):
    torch.manual_seed(seed)
    with native_functions(x):
        return F.dropout(x, share, training)


@pytest.mark.parametrize("share", [1e-5, 0.001, 0.1, 0.5, 0.99])
def test_the_share_is_dropped_and_the_mean_is_kept(share):
    y = dropped(torch.ones(1001, 999), share)
    deviation = (share * (1 - share) / y.numel()) ** 0.5
    assert (y == 0).double().mean() == pytest.approx(share, abs=4 * deviation)
    assert y.unique().tolist() == [0, pytest.approx(1 / (1 - share), rel=1e-3)]


def test_neighbours_and_calls_are_dropped_independently():
    x = torch.ones(2**9, 2**9)
    torch.manual_seed(0)
    with native_functions(x):
        first, second = F.dropout(x, 0.5), F.dropout(x, 0.5)
    correlations = torch.corrcoef(
        torch.stack([first, second, *(first.roll(by) for by in (1, 2, 3, 4, 512))]).flatten(1)
    )
    assert correlations.triu(1).abs().max() < 4 / x.numel() ** 0.5


def test_every_variant_drops_the_same(use_backend):
    masks = []
    for name in cpu.VARIANTS:
        use_backend(name)
        masks.append(dropped(torch.ones(37, 53), 0.3))
    assert all(mask.equal(masks[0]) for mask in masks)


def test_an_empty_tensor_stays_empty():
    assert dropped(torch.ones(0, 3), 0.1).shape == (0, 3)


def test_the_seed_of_pytorch_decides_what_is_dropped():
    x = torch.ones(3, 67)
    assert torch.equal(dropped(x, 0.5, seed=1), dropped(x, 0.5, seed=1))
    assert not torch.equal(dropped(x, 0.5, seed=1), dropped(x, 0.5, seed=2))


@pytest.mark.parametrize(("share", "training"), [(0.0, True), (1.0, True), (0.5, False)])
def test_dropping_all_or_nothing_is_left_to_pytorch(share, training):
    x = torch.ones(2**19)
    torch.manual_seed(0)
    expected = F.dropout(x, share, training)
    assert torch.equal(dropped(x, share, training=training), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [None, 0.3])
@pytest.mark.parametrize("lengths", [None, [8, 5], [3, 0]])
def test_attention_is_pytorchs_weights_with_some_dropped(dtype, scale, lengths, monkeypatch):
    monkeypatch.setattr(cpu, "uses_pairs", lambda: False)  # which rounds the weights too
    torch.manual_seed(0)
    queries, keys, values = leaves = [torch.randn(2, 3, 8, 8, dtype=dtype, requires_grad=True) for _ in range(3)]
    visible = (torch.arange(8) < torch.tensor(lengths)[:, None])[:, None, None] if lengths else None
    grad = torch.randn_like(values)

    torch.manual_seed(1)
    with native_functions(queries), torch.autocast("cpu", enabled=dtype != torch.float32):
        got = F.scaled_dot_product_attention(queries, keys, values, attn_mask=visible, dropout_p=0.25, scale=scale)
    identity = torch.eye(8, dtype=torch.float64).expand_as(values)
    weights = F.scaled_dot_product_attention(queries.double(), keys.double(), identity, visible, scale=scale)
    expected = (weights * dropped(torch.ones(weights.shape), 0.25, seed=1) @ values.double()).to(dtype)

    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, leaves, grad), torch.autograd.grad(expected, leaves, grad))


@pytest.mark.parametrize("setting", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_a_layer_drops_without_pytorchs_draws_and_stays_finite_on_padding_alone(setting):
    shares = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, setting: 0.1}
    config = BertConfig(vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, **shares)
    layer = encoder_blocks(BertModel(config))["layer0"]
    value = Encoded(torch.randn(2, 9, 16), torch.tensor([[True] * 9, [False] * 9])[:, None, None], {})
    with torch.profiler.profile() as profile:
        first, second = layer(value).hidden, layer(value).hidden
    assert first.isfinite().all()
    assert not torch.equal(first, second)
    assert not [event.name for event in profile.events() if "bernoulli" in event.name]


@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": torch.arange(25.0).view(5, 5)},
        {"attn_mask": torch.eye(5, dtype=torch.bool).expand(2, 3, 5, 5)},
        {"key": torch.ones(2, 3, 7, 4), "value": torch.ones(2, 3, 7, 4), "is_causal": True},
        {"value": torch.ones(2, 3, 5, 6)},
    ],
)
def test_attention_that_the_kernel_does_not_cover_is_left_to_pytorch(options):
    options = dict(zip(("query", "key", "value"), torch.randn(3, 2, 3, 5, 4), strict=True)) | options
    with native_functions(options["query"]):
        got = F.scaled_dot_product_attention(**options)
    assert got.equal(F.scaled_dot_product_attention(**options))
