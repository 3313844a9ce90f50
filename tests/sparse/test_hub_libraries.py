"""Sparse layers under transformers and peft, in a user's own code."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from regrow import InputError, SparseLinear, densify, sparsify
from regrow.sparse.sparsify import sparse_layers

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(3, 19).view(2, 8)


def tiny(kind="llama", seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, bos_token_id=1, eos_token_id=2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "falcon"])
@pytest.mark.parametrize("part", ["all", "body"])
def test_a_saved_model_comes_back_with_the_same_logits(kind, part, tmp_path):
    model = tiny(kind)
    sparsify(model if part == "all" else model.base_model, 0.3)
    copy.deepcopy(model).save_pretrained(tmp_path)
    back, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert sparse_layers(model)
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    torch.testing.assert_close(back(TOKENS).logits, model(TOKENS).logits)


def test_a_layer_that_was_put_in_by_hand_is_saved_dense_too(tmp_path):
    model = tiny()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = SparseLinear.from_mask(mlp.up_proj.weight > 0, mlp.up_proj.weight, bias=False)
    model.save_pretrained(tmp_path)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(back(TOKENS).logits, model(TOKENS).logits)


class BuiltSparse(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        sparsify(self.model.layers[0].mlp, 0.3, init="fresh")
        self.lm_head = SparseLinear(16, 32, 0.5, bias=False)


class NeedsAnArgument(BuiltSparse):
    def __init__(self, config, argument):
        super().__init__(config)


@pytest.mark.parametrize(("kind", "arguments"), [(BuiltSparse, ()), (NeedsAnArgument, (1,))])
def test_a_model_that_builds_its_own_sparse_layers_loads_what_it_saves(kind, arguments, tmp_path):
    model = kind(tiny().config, *arguments).eval()
    sparsify(model.model.layers[0].self_attn, 0.3)
    generator = torch.get_rng_state()
    model.save_pretrained(tmp_path)
    assert torch.equal(torch.get_rng_state(), generator)
    back = kind.from_pretrained(tmp_path, *arguments)
    assert len(sparse_layers(back)) == 4
    torch.testing.assert_close(back(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(("kind", "block"), [("llama", 1), ("gpt2", 4)])
def test_what_trainer_saves_just_after_a_regrowth_resumes_with_the_same_pattern(kind, block, tmp_path):
    model, resumed = tiny(kind), tiny(kind, seed=1)
    for each in (model, resumed):
        sparsify(each, 0.3, block=block)
    for layer in sparse_layers(model).values():
        layer.values.data[::3] = 0
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    resumed.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "target"), [("llama", "q_proj"), ("gpt2", "attn.c_proj")])
@pytest.mark.parametrize("first", ["sparsify", "peft"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_adapts_a_sparse_base_in_either_order(kind, target, first):
    peft = pytest.importorskip("peft")
    model, plain = tiny(kind), tiny(kind)
    sparsify(plain, 0.3)
    if first == "sparsify":
        sparsify(model, 0.3)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[target])).eval()
    if first == "peft":
        sparsify(model, 0.3)
    assert len(sparse_layers(model)) == len(sparse_layers(plain))
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert [parameter.shape for parameter in trained] == [(4, 16), (16, 4)]
    model(TOKENS, labels=TOKENS).loss.backward()
    assert trained[1].grad.all()
    trained[1].data.normal_()
    expected = model(TOKENS).logits

    with pytest.raises(InputError, match="densify"):
        copy.deepcopy(model).merge_and_unload()
    torch.testing.assert_close(copy.deepcopy(model).unload()(TOKENS).logits, plain(TOKENS).logits)
    densify(model)
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected)


def test_a_teacher_beside_an_adapted_student_is_left_alone():
    peft = pytest.importorskip("peft")
    student = peft.get_peft_model(tiny(), peft.LoraConfig(r=4, target_modules=["q_proj"]))
    sparsify(torch.nn.ModuleList([student, teacher := tiny().requires_grad_(False)]), 0.3)
    assert (len(sparse_layers(student)), len(sparse_layers(teacher))) == (8, 0)
