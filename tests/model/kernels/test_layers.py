"""The blocks that run on the kernels, against the models that they are made from, in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import regrow
from regrow.model.hub.bert_blocks import encoder_blocks
from regrow.model.hub.causal import Cut, causal_blocks
from regrow.model.profiling import FlopMeter
from regrow.sparse.kernels import cpu
from regrow.sparse.sparsify import sparse_layers
from regrow.tasks.language.config import TransformerSection
from regrow.tasks.language.model import chain_of, transformer

pytestmark = pytest.mark.skipif(not cpu.VARIANTS, reason="the kernels are not built")

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2},
    "mistral": {"intermediate_size": 50, "num_key_value_heads": 1, "hidden_act": "gelu"},
    "qwen2": {"intermediate_size": 48, "num_key_value_heads": 4},
    "qwen3": {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 20},
    "gemma": {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8},  # whose layers are not fused
}
TOKENS = torch.arange(57).view(3, 19) * 7 % 47 + 3
VISIBLE = torch.arange(19) < torch.tensor([[19], [4], [11]])


def logits_of(blocks):
    lazy = nn.Sequential(*blocks.values())(TOKENS)
    return F.linear(lazy.features, lazy.weight).view(*TOKENS.shape, -1)


def encoded_by(model):
    first, *layers = encoder_blocks(model).values()
    return nn.Sequential(*layers)(first(TOKENS, VISIBLE)).hidden


def case(family, *, sparse, dropout=0.0):
    """A model, its output through the engine's blocks, and through its own forward."""
    if family == "own":
        model = transformer(TransformerSection(width=32, depth=2, heads=2, context=19, dropout=dropout), 50)
        ways = lambda model: logits_of(chain_of(model, None)), lambda model: model(TOKENS)
    elif family in DECODERS:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **DECODERS[family]))
        ways = lambda model: logits_of(causal_blocks(model, Cut.LAYERS)), lambda model: model(TOKENS).logits
    else:
        wide = {"hidden_dim" if family == "distilbert" else "intermediate_size": 48}
        model = AutoModel.from_config(AutoConfig.for_model(family, **SIZES, **wide))
        ways = encoded_by, lambda model: model(TOKENS, VISIBLE).last_hidden_state
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    if sparse:
        regrow.sparsify(model, 0.3, block=4, exclude=[name for name in ("lm_head",) if hasattr(model, name)])
    return model.eval(), *ways


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("family", ["own", *DECODERS, "bert", "roberta", "distilbert"])
def test_the_blocks_give_the_models_outputs_and_gradients(family, sparse):
    model, through_blocks, directly = case(family, sparse=sparse)
    wide = copy.deepcopy(model).double()
    with torch.profiler.profile() as profile:
        got = through_blocks(model)
    assert sum(event.name == "regrow::attention" for event in profile.events()) == 2
    expected, grad = directly(wide), torch.randn_like(got)
    torch.testing.assert_close(got, expected.float(), rtol=1e-4, atol=1e-4)
    got.backward(grad)
    expected.backward(grad.to(expected.dtype))
    grads = (
        {name: x.grad.float() for name, x in each.named_parameters() if x.grad is not None} for each in (model, wide)
    )
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["own", "gpt2", "bert", "distilbert"])
def test_each_dropout_of_a_layer_takes_effect(family):
    model, through_blocks, _ = case(family, sparse=True)
    plain = through_blocks(model)
    for dropout in (module for module in model.modules() if isinstance(module, nn.Dropout)):
        dropout.train().p = 0.5
        assert not through_blocks(model).allclose(plain, atol=1e-3)
        dropout.eval()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_gated_layer_is_four_products_and_drops_attention_only_in_training(family):
    model, through_blocks, _ = case(family, sparse=True)
    model.model.layers[0].self_attn.attention_dropout = 0.5
    with torch.profiler.profile() as profile:
        plain = through_blocks(model)
    names = [event.name for event in profile.events()]
    assert [names.count(f"regrow::sparse_{name}") for name in ("linear", "feed_forward")] == [4, 4]
    assert through_blocks(model).equal(plain)
    assert not through_blocks(model.train()).allclose(plain, atol=1e-3)


def test_a_gated_layer_may_drop_all_its_attention():
    model, through_blocks, directly = case("llama", sparse=False)
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 1.0
    torch.testing.assert_close(through_blocks(model.train()), directly(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["own", "gpt2", "llama", "bert"])
def test_a_hook_is_not_passed_over(family):
    model, through_blocks, directly = case(family, sparse=True)
    [*sparse_layers(model).values()][2].register_forward_hook(lambda _, __, output: -output)
    torch.testing.assert_close(through_blocks(model), directly(model), rtol=1e-4, atol=1e-4)


def test_collecting_hidden_states_once_leaves_the_layers_fused():
    model, through_blocks, _ = case("bert", sparse=True)
    before = through_blocks(model)
    model(TOKENS, output_hidden_states=True)
    assert through_blocks(model).equal(before)


def test_joined_and_fused_layers_are_each_counted():
    model, through_blocks, _ = case("bert", sparse=True)
    with FlopMeter() as meter:
        through_blocks(model).sum().backward()
    counts = [meter.per_block[layer._planned] for layer in sparse_layers(model.encoder).values()]
    assert counts == [6 * TOKENS.numel() * 16] * 12
