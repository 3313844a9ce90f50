"""The dropout of BERT's layers on the CPU, against its definition and PyTorch's attention."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import BertConfig, BertModel

from regrow.model.hub.bert_blocks import Encoded, encoder_blocks
from regrow.model.hub.dropout import quick_dropout


def dropped(x, share, seed=0, training=True):
    torch.manual_seed(seed)
    with quick_dropout(nn.Identity(), x):
        return F.dropout(x, share, training)


@pytest.mark.parametrize("share", [0.001, 0.1, 0.5, 0.99])
def test_the_share_is_dropped_and_the_mean_is_kept(share):
    y = dropped(torch.ones(1001, 999), share)
    deviation = (share * (1 - share) / y.numel()) ** 0.5
    assert (y == 0).double().mean() == pytest.approx(share, abs=4 * deviation)
    assert y.unique().tolist() == [0, pytest.approx(1 / (1 - share), rel=1e-3)]


def test_neighbours_and_calls_are_dropped_independently():
    x = torch.ones(2**18)
    torch.manual_seed(0)
    with quick_dropout(nn.Identity(), x):
        first, second = F.dropout(x, 0.5), F.dropout(x, 0.5)
    correlations = torch.corrcoef(torch.stack([first, second, *(first.roll(by) for by in (1, 2, 3, 4))]))
    assert correlations.triu(1).abs().max() < 4 / len(x) ** 0.5


def test_an_empty_tensor_stays_empty():
    assert dropped(torch.ones(0, 3), 0.1).shape == (0, 3)


def test_the_seed_of_pytorch_decides_what_is_dropped():
    x = torch.ones(3, 67)
    assert torch.equal(dropped(x, 0.5, seed=1), dropped(x, 0.5, seed=1))
    assert not torch.equal(dropped(x, 0.5, seed=1), dropped(x, 0.5, seed=2))


@pytest.mark.parametrize(("share", "training"), [(0.0, True), (1e-5, True), (1.0, True), (0.5, False)])
def test_what_sixteen_bits_cannot_do_is_left_to_pytorch(share, training):
    x = torch.ones(2**19)
    torch.manual_seed(0)
    expected = F.dropout(x, share, training)
    assert torch.equal(dropped(x, share, training=training), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [None, 0.3])
@pytest.mark.parametrize("lengths", [None, [8, 5], [3, 0]])
def test_attention_is_pytorchs_weights_with_some_dropped(dtype, scale, lengths):
    torch.manual_seed(0)
    queries, keys, values = leaves = [torch.randn(2, 3, 8, 8, dtype=dtype, requires_grad=True) for _ in range(3)]
    visible = (torch.arange(8) < torch.tensor(lengths)[:, None])[:, None, None] if lengths else None
    grad = torch.randn_like(values)

    torch.manual_seed(1)
    with quick_dropout(nn.Identity(), queries), torch.autocast("cpu", enabled=dtype != torch.float32):
        got = F.scaled_dot_product_attention(queries, keys, values, attn_mask=visible, dropout_p=0.25, scale=scale)
    identity = torch.eye(8, dtype=torch.float64).expand_as(values)
    weights = F.scaled_dot_product_attention(queries.double(), keys.double(), identity, visible, scale=scale)
    expected = (dropped(weights, 0.25, seed=1) @ values.double()).to(dtype)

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
