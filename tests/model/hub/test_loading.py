"""A deferred transformers model is the one that `from_pretrained` gives."""

import logging

import pytest
import torch
import transformers
from run_cases import checkpoint_at, make_run
from safetensors.torch import save_file
from training_cases import train

import regrow
from regrow.base.deferred import deferring, is_absent, on_demand, settle, tensors_of
from regrow.config.sparsity import SparsitySection
from regrow.model.hub.causal import CAUSAL
from regrow.model.hub.origin import Origin, files_of
from regrow.model.hub.weights import load_state
from regrow.sparse.sparsify import sparsify
from regrow.sparse.stored import describe

SIZES = {"vocab_size": 24, "hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "initializer_range": 0.3}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
GATED = {"intermediate_size": 16, "num_key_value_heads": 1}
MODELS = {
    "gpt2": {},
    "llama": GATED,
    "gemma2": GATED | {"head_dim": 4},  # its embedding's scale is a buffer that no file holds
    "gpt_neo": {"attention_types": [[["local"], 3]], "window_size": 2},  # as are its masks
    "mixtral": GATED | {"num_local_experts": 2},
}
TOKENS = torch.tensor([[2, 5, 6, 7, 3]])


def random_model(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def deferred(place, *options):
    origin = place if isinstance(place, Origin) else Origin.named(str(place))
    with deferring():
        return origin.model(CAUSAL, origin.config(), *options).eval()


def assert_waits_and_then_equals(model, reference):
    assert all(is_absent(weight) for weight in model.parameters() if weight.ndim > 1)
    with torch.no_grad():
        expected = reference(TOKENS).logits
        with on_demand(model):
            assert torch.equal(model(TOKENS).logits, expected)
        settle(tensors_of(model))
        assert torch.equal(model(TOKENS).logits, expected)
    assert [*dict(model.named_parameters())] == [*dict(reference.named_parameters())], "other ties"


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "gpt_neo"])
def test_shards_in_16_bits_are_read_when_they_are_needed(tmp_path, kind):
    random_model(kind).bfloat16().save_pretrained(tmp_path, max_shard_size="1KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 2
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_waits_and_then_equals(deferred(tmp_path), reference)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_neo"])
def test_a_model_built_for_a_resume_has_the_buffers_that_no_file_holds(kind):
    reference = random_model(kind)
    model = deferred(Origin.stored(files_of(reference)))
    load_state(model, reference.state_dict())
    assert_waits_and_then_equals(model, reference)


@pytest.mark.parametrize("change", [0, 1])
def test_an_output_layer_that_is_stored_too_is_tied_only_if_it_is_the_same(tmp_path, change):
    model = random_model("gpt2")
    model.config.save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tensors["lm_head.weight"][11, 3] += change
    save_file(tensors, tmp_path / "model.safetensors")
    assert_waits_and_then_equals(deferred(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_weights_that_transformers_rearranges_are_loaded_whole(tmp_path, caplog):
    (reference := random_model("mixtral")).save_pretrained(tmp_path)
    with caplog.at_level(logging.INFO, "regrow"):
        model = deferred(tmp_path)
    assert "each process loads them all" in caplog.text
    assert torch.equal(model(TOKENS).logits, reference(TOKENS).logits)


@pytest.mark.parametrize("sparsity", [None, SparsitySection(density=0.25)], ids=["kept sparse", "to be pruned anew"])
def test_fewer_layers_of_a_sparse_run_wait_as_well(tmp_path, sparsity):
    model = random_model("llama")
    files = files_of(model)
    sparsify(model, 0.5, exclude="lm_head")
    run = make_run(tmp_path / "run", checkpoint_at(1, model=model.state_dict(), sparse=describe(model), files=files))
    origin = Origin.named(str(run))
    whole = origin.model(CAUSAL, origin.config(), sparsity, 2).eval()
    assert_waits_and_then_equals(deferred(run, sparsity, 2), whole)


def test_a_users_task_defers_a_pretrained_model_and_trains_it_as_a_whole_one(tmp_path):
    random_model("llama").save_pretrained(tmp_path / "llama", max_shard_size="1KB")
    waiting = []

    def trained(load):
        def make(config):
            model = load(tmp_path / "llama")
            waiting.append(is_absent(model.lm_head.weight))
            return regrow.Task(model, [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2)

        settings = {"train.steps": 2, "batch.size": 2, "sparsity.density": 0.5}
        return train(make, tmp_path / f"run{len(waiting)}", settings)["weights_sha256"]

    deferred = trained(lambda folder: regrow.defer_pretrained(folder, CAUSAL))
    assert deferred == trained(transformers.AutoModelForCausalLM.from_pretrained)
    assert waiting == [True, False]
    assert not is_absent(regrow.defer_pretrained(tmp_path / "llama", CAUSAL).lm_head.weight)
    with pytest.raises(regrow.InputError, match="give the name of one"):
        regrow.defer_pretrained(tmp_path / "llama", transformers.AutoModelForCausalLM)
