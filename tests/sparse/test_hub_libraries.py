"""Sparse layers under transformers and peft, in a user's own code."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from regrow import InputError, densify, sparsify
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
