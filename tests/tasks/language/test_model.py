import pytest
import torch
import torch.nn.functional as F
from language_cases import reference_logits
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from regrow.model.logits import LazyLogits
from regrow.tasks.language.attention import Attention
from regrow.tasks.language.config import TransformerSection
from regrow.tasks.language.model import LazyHead, transformer


def model_of(**settings):
    torch.manual_seed(0)
    return transformer(TransformerSection(**{"width": 24, "depth": 2, "heads": 3, "context": 9, **settings}), 31)


def features_weight_targets(rows=(3, 7), vocab=29):
    torch.manual_seed(0)
    targets = torch.randint(vocab, rows)
    targets[0, :3] = -100
    return torch.randn(*rows, 12, requires_grad=True), torch.randn(vocab, 12, requires_grad=True), targets


def plain_loss(features, weight, targets):
    return F.cross_entropy(F.linear(features.double(), weight.double()).flatten(0, 1), targets.flatten())


@pytest.mark.parametrize("settings", [{}, {"bias": True, "embedding": 8, "ffn": 10}])
def test_logits_and_gradients_match_the_formulas(settings):
    model = model_of(**settings).double()
    tokens, direction = torch.randint(31, (2, 9)), torch.randn(2, 9, 31, dtype=torch.float64)
    weights = dict(model.named_parameters())
    found, expected = model(tokens), reference_logits(weights, tokens, heads=3)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-6)
    gradients = [torch.autograd.grad(logits, list(weights.values()), direction) for logits in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-5)


def test_the_head_is_the_embedding_and_biases_are_optional():
    model = model_of(embedding=8)
    assert model.head.weight is model.embedding.tokens.weight
    assert sum(p.numel() for p in model.parameters()) == 31 * 8 + 2 * 8 * 24 + 2 * (12 * 24 * 24 + 2 * 24) + 24


def test_dropout_acts_only_in_training():
    model, tokens = model_of(dropout=0.5), torch.randint(31, (2, 9))
    assert not model(tokens).equal(model(tokens))
    assert model.eval()(tokens).equal(model_of()(tokens))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mixed", [False, True])
def test_16_bit_gradients_are_near_the_exact_ones(dtype, mixed):
    model, exact = model_of(embedding=8).to(torch.float32 if mixed else dtype), model_of(embedding=8)
    tokens = torch.randint(31, (4, 10))
    with torch.autocast("cpu", dtype, enabled=mixed):
        logits = LazyHead(model.head, 2)(model[:-1](tokens[:, :-1]))
        loss = logits.cross_entropy(tokens[:, 1:])
    (1024 * loss).backward()
    F.cross_entropy(exact(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
    assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
    for found, expected in zip(model.parameters(), exact.parameters(), strict=True):
        assert (found.grad.float() / 1024 - expected.grad).norm() < 0.05 * expected.grad.norm()


@pytest.mark.parametrize("chunks", [None, 1, 4, 100])
def test_chunked_loss_equals_cross_entropy(chunks):
    features, weight, targets = features_weight_targets()
    logits = LazyLogits(features, weight, torch.float32, chunks)
    found, expected = logits.cross_entropy(targets), plain_loss(features, weight, targets)
    assert found.item() == pytest.approx(expected.item(), rel=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, (features, weight)) for loss in (found, expected)))
    assert logits.argmax().equal((features @ weight.T).argmax(-1))
    assert LazyLogits(features, weight, torch.float32, chunks).argmax().equal(logits.argmax())


def test_a_frozen_embedding_still_passes_the_gradient_on():
    features, weight, targets = features_weight_targets()
    LazyLogits(features, weight.detach(), torch.float32).cross_entropy(targets).backward()
    torch.testing.assert_close(features.grad, *torch.autograd.grad(plain_loss(features, weight, targets), features))


def test_a_micro_batch_with_no_counted_token_adds_nothing():
    features, weight, targets = features_weight_targets()
    loss = LazyLogits(features, weight, torch.float32).cross_entropy(targets.fill_(-100))
    loss.backward()
    assert loss == 0
    assert not features.grad.any()
    assert not weight.grad.any()


def test_a_sum_over_many_rows_does_not_overflow_fp16():
    features, weight = torch.full((1, 40_000, 2), 8.0), torch.zeros(2, 2, requires_grad=True)
    LazyLogits(features, weight, torch.float16).cross_entropy(torch.zeros(1, 40_000, dtype=torch.int64)).backward()
    torch.testing.assert_close(weight.grad, torch.tensor([[-4.0, -4.0], [4.0, 4.0]]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float16, 0.003)])
def test_with_tensor_cores_every_product_has_16_bit_factors_and_the_gradient_stays_fp32(monkeypatch, dtype, tolerance):
    factors = []

    class TensorCores(TorchDispatchMode):
        """Gives the CPU the product of 16-bit factors into fp32 that PyTorch has only for GPUs."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                factors.extend(each.dtype for each in args if isinstance(each, torch.Tensor))
            if operator is torch.ops.aten.mm.dtype:
                return args[0].to(args[2]) @ args[1].to(args[2])
            return operator(*args, **(kwargs or {}))

    monkeypatch.setattr("regrow.model.logits._has_tensor_cores", lambda device: True, raising=False)
    features, weight, targets = features_weight_targets()
    with TensorCores():
        LazyLogits(features, weight, dtype, chunks=2).cross_entropy(targets).backward()
    [expected] = torch.autograd.grad(plain_loss(features, weight, targets), weight)
    assert set(factors) == {dtype}
    assert (weight.grad - expected).norm() < tolerance * expected.norm()
    assert not weight.grad.to(dtype).float().equal(weight.grad)


def test_no_tensor_is_larger_than_a_chunk_of_the_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    features, weight, targets = features_weight_targets(rows=(4, 50), vocab=1000)
    with Watch():
        logits = LazyLogits(features, weight, torch.float32, chunks=8)
        logits.cross_entropy(targets).backward()
        logits.argmax()
    assert max(sizes) == 4 * 50 * 1000 // 8


def test_attention_is_the_same_without_the_fused_kernel_and_in_one_graph():
    layer, x = Attention(16, 2, 8, bias=False), torch.randn(2, 5, 16, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        unfused = layer(x)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)(x)
    expected, *others = ((y, torch.autograd.grad(y.square().sum(), x)) for y in (layer(x), unfused, compiled))
    torch.testing.assert_close(others, [expected] * 2)
