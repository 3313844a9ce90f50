"""Each kernel of a transformer layer, forward and backward, against plain PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama

from regrow import SparseLinear
from regrow.model.kernels.activation import activate, kind_of
from regrow.model.kernels.attention import attend
from regrow.model.kernels.linear import feed_forward, project
from regrow.model.kernels.residual import add, add_norm, drop
from regrow.sparse.kernels import cpu

pytestmark = pytest.mark.skipif(not cpu.VARIANTS, reason="the kernels are not built")

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
ACTIVATIONS = {"gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh"), "relu": nn.ReLU(), "silu": nn.SiLU()}
DTYPES = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def unpaired(variant, monkeypatch):
    monkeypatch.setattr(cpu, "uses_pairs", lambda: False)


@pytest.fixture(params=[*TOLERANCES, "pairs of bf16"], ids=str)
def attention_dtype(request, unpaired, variant, monkeypatch):
    if request.param in TOLERANCES:
        return request.param
    if not cpu._native.has_pairs(variant):
        pytest.skip("these kernels cannot multiply pairs here")
    monkeypatch.setattr(cpu, "uses_pairs", lambda: True)
    return torch.bfloat16


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def with_gradients(outputs, leaves):
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(each.shape, generator=generator).bfloat16().to(each.dtype) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]


def assert_agree(got, expected, leaves):
    """Each output and gradient, to within a share of its largest element."""
    for ours, theirs in zip(with_gradients(got, leaves), with_gradients(expected, leaves), strict=True):
        tolerance = max(TOLERANCES[each.dtype] for each in (*got, ours)) * max(theirs.abs().max().item(), 1)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance)


def factors(shape, share):
    """Those that the next kernel will use."""
    with torch.random.fork_rng():
        return drop(torch.ones(shape), share).double()


def plain_attention(queries, keys, values, visible, kept=1):
    group = queries.shape[2] // keys.shape[2]
    keys, values = (each.double().repeat_interleave(group, 2) for each in (keys, values))
    scores = torch.einsum("bqhf,bkhf->bhqk", queries.double(), keys) / queries.shape[-1] ** 0.5
    weights = scores.masked_fill(~visible[:, None], -1e300).softmax(-1) * visible[:, None]
    return torch.einsum("bhqk,bkhf->bqhf", weights * kept, values)


@pytest.mark.parametrize(("tokens", "features"), [(1, 1), (5, 6), (16, 16), (33, 64), (70, 20), (131, 80)])
@pytest.mark.parametrize("mask", ["none", "causal", "padding", "any", "causal padding"])
def test_attention(attention_dtype, tokens, features, mask):
    queries = leaf(3, 4, tokens, features, dtype=attention_dtype)
    keys, values = (leaf(3, tokens, 2, features, dtype=attention_dtype) for _ in range(2))
    visible = None
    if "padding" in mask:
        visible = torch.arange(tokens) >= torch.tensor([0, tokens // 2, tokens])[:, None, None]
    if mask == "any":
        visible = torch.rand(1, tokens, tokens) < 0.2
    sees = torch.ones(3, tokens, tokens, dtype=torch.bool) & (True if visible is None else visible)
    share = 0.3 * (tokens % 2)
    kept, inputs = factors((3, 4, tokens, tokens), share), (queries.transpose(1, 2), keys, values)
    got = attend(*inputs, causal="causal" in mask, visible=visible, dropout=share)
    expected = plain_attention(*inputs, sees.tril() if "causal" in mask else sees, kept)
    assert_agree([got], [expected], [queries, keys, values])


@pytest.mark.parametrize("features", [2, 12, 64])
def test_attention_rotates_the_queries_and_keys_of_joined_heads(features):
    joined, turns = leaf(2, 37, 3, 2, features), torch.polar(torch.ones(()), 7 * torch.rand(37, features // 2))
    *turned, values = joined.double().unbind(2)
    turned = (torch.view_as_complex(each.unflatten(-1, (-1, 2))) * turns[:, None] for each in turned)
    expected = plain_attention(
        *(torch.view_as_real(each).flatten(-2) for each in turned), values, torch.ones(1, 1, 1) > 0
    )
    assert_agree([attend(joined, turns=turns)], [expected], [joined])


@pytest.mark.parametrize("features", [2, 12, 64, 80])
def test_attention_rotates_the_halves_of_a_head_as_llama_does(attention_dtype, features):
    inputs = [leaf(2, 37, heads, features, dtype=attention_dtype) for heads in (4, 2, 2)]
    angles = 7 * torch.rand(37, features // 2)
    cos, sin = (each.repeat(1, 2)[None].double() for each in (angles.cos(), angles.sin()))
    turned = modeling_llama.apply_rotary_pos_emb(inputs[0].double(), inputs[1].double(), cos, sin, 2)
    got = attend(*inputs, turns=torch.polar(torch.ones(()), angles), halves=True)
    assert_agree([got], [plain_attention(*turned, inputs[2], torch.ones(1, 1, 1) > 0)], inputs)


def test_attention_is_about_as_exact_as_pytorchs_in_the_same_type(attention_dtype):
    inputs = [leaf(2, 128, 4, 64, dtype=attention_dtype) for _ in range(3)]
    theirs = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in inputs)).transpose(1, 2)
    outputs = attend(*inputs), theirs, plain_attention(*inputs, torch.ones(1, 1, 1) > 0)
    for ours, theirs, exact in zip(*(with_gradients([each], inputs) for each in outputs), strict=True):
        assert (ours.double() - exact).norm() <= 1.5 * (theirs.double() - exact).norm()


def test_attention_bears_huge_scores_and_passes_on_a_nan():
    inputs = [1000 * torch.randn(1, 40, 1, 8) for _ in range(3)]
    torch.testing.assert_close(attend(*inputs), plain_attention(*inputs, torch.ones(1, 1, 1) > 0).float())
    inputs[0][0, 3, 0, 0] = torch.nan
    assert attend(*inputs).isnan().any(-1).flatten().nonzero().tolist() == [[3]]


@DTYPES
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (7, 64), (1100, 75)])
@pytest.mark.parametrize(("share", "bias"), [(None, True), (0.0, False), (0.2, True)])
def test_the_residual_sum_and_its_norm(dtype, rows, width, share, bias):
    norm = nn.LayerNorm(width, eps=0.01, bias=bias, dtype=dtype)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x, branch = leaf(rows, width, dtype=dtype), None if share is None else leaf(rows, width, dtype=dtype)
    total = x.double() + (0 if share is None else branch * factors(x.shape, share))
    normed = F.layer_norm(total, [width], *(each.double() for each in norm.parameters()), eps=0.01)
    got = add_norm(x, branch, nn.Dropout(share or 0), norm)
    assert_agree(got, [total, normed], [x, *norm.parameters(), *([] if branch is None else [branch])])


@DTYPES
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (1100, 75)])
def test_an_rms_norm(dtype, rows, width):
    norm = modeling_llama.LlamaRMSNorm(width, eps=0.01).to(dtype)
    nn.init.normal_(norm.weight)
    x, branch = leaf(rows, width, dtype=dtype), leaf(rows, width, dtype=dtype)
    total = x.double() + branch + 1
    normed = F.rms_norm(total, [width], norm.weight.double(), eps=0.01)
    assert_agree(add_norm(x + 1, branch, None, norm), [total, normed], [x, branch, norm.weight])


@pytest.mark.parametrize("share", [0.0, 0.2])
def test_under_autocast_the_sum_keeps_fp32_between_branches_of_bf16(share):
    norm, x, branch = nn.LayerNorm(75), leaf(9, 75), leaf(9, 75, dtype=torch.bfloat16)
    total = x.double() + branch * factors(x.shape, share)
    got = add_norm(x, branch, nn.Dropout(share), norm, torch.bfloat16)
    assert [each.dtype for each in got] == [torch.float32, torch.bfloat16]
    torch.testing.assert_close(got[0], total.float())
    normed = F.layer_norm(total, [75], *(each.double() for each in norm.parameters()))
    assert_agree(got, [total, normed], [x, branch, *norm.parameters()])

    total = x.double() + branch * factors(x.shape, share)
    got = add(x, branch, nn.Dropout(share))
    torch.testing.assert_close(got, total.float())
    assert_agree([got], [total], [x, branch])


def test_a_norm_bears_a_large_mean():
    x = 1000 + torch.randn(4, 96)
    got = add_norm(x, None, None, nn.LayerNorm(96))[1]
    torch.testing.assert_close(got.double(), F.layer_norm(x.double(), [96]), rtol=0, atol=1e-3)


@DTYPES
@pytest.mark.parametrize("training", [True, False])
def test_the_residual_sum_alone(dtype, training):
    x, branch = leaf(9, 45, dtype=dtype), leaf(9, 45, dtype=dtype)
    expected = x.double() + branch * factors(x.shape, 0.4 * training)
    assert_agree([add(x, branch, nn.Dropout(0.4).train(training))], [expected], [x, branch])


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_an_activation_and_its_slope(kind):
    x = torch.cat([torch.linspace(-12, 12, 40_001), torch.tensor([0, -1e4, 1e4])]).requires_grad_()
    got, expected = activate(x, kind), ACTIVATIONS[kind](x.double())
    torch.testing.assert_close(got.double(), expected, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)), rtol=0, atol=1e-5)
    assert activate(torch.tensor([torch.nan]), kind).isnan()
    assert kind_of(ACTIVATIONS[kind]) == kind


@pytest.mark.parametrize("activation", [nn.ReLU6(), nn.LeakyReLU(), nn.PReLU(init=0), nn.Tanh()], ids=str)
def test_another_activation_has_no_kernel(activation):
    assert kind_of(activation) is None


def plain_linear(layer, x):
    return F.linear(x.double(), layer.dense_weight().double(), None if layer.bias is None else layer.bias.double())


@pytest.mark.parametrize(("block", "density"), [(1, 0.1), (1, 0.9), ((4, 1), 0.2), (4, 0.2), (16, 0.3)], ids=str)
@pytest.mark.parametrize(
    ("rows", "hidden", "kind", "dtype"),
    [
        (3, 40, "gelu", torch.float32),
        (9, 131, "silu", torch.float32),
        (16, 64, "gelu_tanh", torch.float16),
        (77, 256, "relu", torch.float32),
        (150, 2100, "gelu", torch.bfloat16),
        (1100, 250, "gelu", torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("gated", [False, True])
def test_a_feed_forward_block(block, density, rows, hidden, kind, dtype, gated):
    up, *gates = (
        SparseLinear(126, hidden, density, block=block, bias=rows != 77, dtype=dtype) for _ in range(1 + gated)
    )
    down, x = SparseLinear(hidden, 120, density, block=block, dtype=dtype), leaf(rows, 126, dtype=dtype)
    inner = plain_linear(up, x)
    inner = ACTIVATIONS[kind](plain_linear(gates[0], x)) * inner if gated else ACTIVATIONS[kind](inner)
    leaves = [x, *nn.ModuleList([up, down, *gates]).parameters()]
    assert_agree([feed_forward(up, kind, down, x, *gates)], [plain_linear(down, inner)], leaves)


def test_a_feed_forward_block_refuses_a_second_derivative():
    x = leaf(9, 16)
    y = feed_forward(SparseLinear(16, 16, 0.5), "gelu", SparseLinear(16, 16, 0.5), x)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(("block", "outputs", "parts"), [(1, 30, 1), (4, 32, 1), ((4, 1), 32, 1), (4, 30, 3)], ids=str)
def test_projections_are_joined_and_follow_a_new_pattern(block, outputs, parts):
    layers, x = [SparseLinear(22, outputs, 0.3, block=block) for _ in range(3)], leaf(19, 22)
    for layer in layers:
        layer.reset_parameters()
        got, expected = project(layers, x), torch.cat([plain_linear(each, x) for each in layers], 1)
        assert len(got) == parts
        assert_agree([torch.cat(got, 1)], [expected], [x, *nn.ModuleList(layers).parameters()])


def test_the_threads_change_no_bit():
    up, down, norm = SparseLinear(96, 300, 0.2), SparseLinear(300, 96, 0.2), nn.LayerNorm(96)
    joined, results, before = leaf(9, 130, 3, 3, 32), [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            x = attend(joined, dropout=0.1).view(-1, 96)
            outputs = add_norm(x, feed_forward(up, "gelu", down, x), nn.Dropout(0.1), norm)
            results.append(with_gradients(outputs, [joined, *nn.ModuleList([up, down, norm]).parameters()]))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
