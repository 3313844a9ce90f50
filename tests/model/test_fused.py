"""The fused form of a shipped model, against transformers on dense weights."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from shipped_cases import MODELS, error, inputs_for, real_outputs, sparse_model

import regrow
from regrow.model.hub.fused import stack
from regrow.model.hub.fused.forward import fuse
from regrow.sparse.kernels import cpu
from regrow.sparse.packing import pack, quantizable, unpack

FUSED = [name for name in MODELS if name != "electra"]
pytestmark = pytest.mark.skipif(not cpu.VARIANTS, reason="the kernels are not built")


@pytest.fixture
def calls(monkeypatch):
    """The shapes that reach the kernels."""
    found, run = [], stack.Stack.__call__
    monkeypatch.setattr(
        stack.Stack, "__call__", lambda self, x, *rest: found.append(x.shape[:2]) or run(self, x, *rest)
    )
    return found


def pair(name, block=1, int8=False, **changes):
    """A fused model, and the dense one with the same weights."""
    dense = sparse_model(name, block, **changes).requires_grad_(False)
    fused = copy.deepcopy(dense)
    unpack(fused, pack(dense, [name for group in quantizable(dense) for name in group if int8]))
    fuse(fused)
    regrow.densify(dense)
    return fused, dense


def is_fused(model):
    return "forward" in vars(model.base_model) and model.base_model.forward.plan() is not None


@pytest.mark.parametrize("name", FUSED)
def test_it_gives_the_outputs_of_transformers(variant, name, calls):
    for block, left in (1, False), ((4, 1), True), (16, False):
        (fused, dense), inputs = pair(name, block), inputs_for(name, (37, 5, 21, 70, 1, 66), left and name != "vit")
        assert error(real_outputs(fused, inputs), real_outputs(dense, inputs)) < 2e-5
        assert calls[-1][0] == 6


@pytest.mark.parametrize("name", ["bert", "vit", "llama"])
@pytest.mark.parametrize("block", [1, (4, 1), 4], ids=str)
def test_in_int8_it_gives_what_its_layers_give_one_by_one(variant, name, block):
    (fused, dense), inputs = pair(name, block, int8=True), inputs_for(name, (9,) * 12)
    assert is_fused(fused)
    together = fused.base_model(**inputs)[0]
    apart = fused.base_model.forward.__wrapped__(**inputs)[0]
    assert (together - apart).abs().amax(-1).median() < 1e-4  # in a few samples an integer rounds the other way
    assert error(together, dense.base_model(**inputs)[0]) < 0.1


@pytest.mark.parametrize("name", ["roberta", "gpt2"])
@pytest.mark.parametrize("int8", [False, True])
def test_a_samples_bits_depend_on_neither_its_batch_nor_the_threads(variant, name, int8):
    model = pair(name, int8=int8, hidden_size=160, intermediate_size=640, max_position_embeddings=400)[0].base_model
    lengths, threads = (37, 1, 16, 300, 65, 2), torch.get_num_threads()
    inputs = inputs_for(name, lengths)
    alone = [model(inputs["input_ids"][row : row + 1, :length])[0][0] for row, length in enumerate(lengths)]
    torch.set_num_threads(3)
    try:
        together, short = model(**inputs)[0], model(inputs["input_ids"][:1, :37])[0][0]
    finally:
        torch.set_num_threads(threads)
    assert short.equal(alone[0])
    assert all(row[: len(own)].equal(own) for row, own in zip(together, alone, strict=True))


def test_padding_gets_the_output_of_its_first_place_and_any_other_masked_token_its_own():
    (fused, dense), inputs = pair("distilbert"), inputs_for("distilbert", (9, 4))
    inputs["input_ids"][1, 7:] = 3
    ours, theirs = fused(**inputs).start_logits[1], dense(**inputs).start_logits[1]
    torch.testing.assert_close(ours[4:], theirs[[4, 4, 4, 7, 8]])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 45}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_generate_gives_the_tokens_of_transformers(variant, name, options, calls):
    fused, dense = pair(name)
    inputs = inputs_for(name, (9,) if "prompt_lookup_num_tokens" in options else (9, 4), left=True)
    inputs["input_ids"][:, 6:] = inputs["input_ids"][:, :3]
    options = {"max_new_tokens": 6, "eos_token_id": None, "pad_token_id": 0} | options
    assert fused.generate(**inputs, **options).equal(dense.generate(**inputs, **options))
    assert len(calls) > 5


@pytest.mark.parametrize("int8", [False, True])
def test_a_cache_can_be_copied_and_passes_between_both_forms(variant, int8):
    model, tokens = pair("qwen2", int8=int8)[0], torch.randint(100, (1, 24))
    name = model.base_model.forward.plan().cache_name
    expected, cache = model(tokens).logits, transformers.DynamicCache()
    model(tokens[:, :20], **{name: cache})
    branch = copy.deepcopy(cache)
    model(tokens[:, :2], **{name: cache})
    for at, options in (20, {}), (21, {"output_hidden_states": True}), (22, {}), (23, {}):
        found = model(tokens[:, at : at + 1], **{name: branch}, **options).logits
        assert error(found[0, 0], expected[0, at]) < (0.1 if int8 else 1e-5)
    assert (cache.get_seq_length(), branch.get_seq_length()) == (22, 24)


def test_a_model_that_is_changed_is_planned_anew_or_runs_layer_by_layer():
    (fused, dense), inputs = pair("bert"), inputs_for("bert")

    def agree():
        return error(fused(**inputs).logits, dense(**inputs).logits) < 1e-4

    assert agree()
    hooks = [each.bert.encoder.layer[1].output.register_forward_hook(lambda *a: -a[2]) for each in (fused, dense)]
    assert agree()
    assert not is_fused(fused)
    for hook, model in zip(hooks, (fused, dense), strict=True):
        hook.remove()
        model.bert.encoder.layer[0].output.LayerNorm.weight.data = torch.linspace(0, 2, 40)
        model.bert.encoder.layer[0].attention.self.value.bias.add_(1)
    assert agree()
    assert is_fused(fused)
    for model in fused, dense:
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.Tanh()
    assert agree()
    assert not is_fused(fused)


def test_a_structure_that_computes_otherwise_is_found_out_by_its_outputs():
    fused, _ = pair("bert", int8=True)
    fused.bert.encoder.layer[1].attention.self.scaling = 1.0
    assert not is_fused(fused)
    assert not is_fused(pair("electra")[0])
    assert not is_fused(pair("bert", int8=True, is_decoder=True, use_cache=False, initializer_range=0.02)[0])
    assert not is_fused(pair("qwen2", use_sliding_window=True, sliding_window=20, max_window_layers=0)[0])


def test_what_the_fused_form_cannot_give_comes_from_the_models_own_forward():
    (fused, dense), inputs = pair("bert"), inputs_for("bert")
    for options in (
        {"output_hidden_states": True},
        {"return_dict": False},
        {"position_ids": torch.arange(37)[None] // 2},
    ):
        torch.testing.assert_close(fused.bert(**inputs, **options), dense.bert(**inputs, **options), atol=1e-4, rtol=0)
    assert is_fused(fused)
    fused.requires_grad_()(**inputs).logits.sum().backward()
    assert fused.bert.encoder.layer[0].output.dense.values.grad.any()
    with torch.no_grad():
        fused.bert.encoder.layer[0].output.dropout.train()
        assert not fused(**inputs).logits.equal(fused(**inputs).logits)


def test_threads_share_a_model_from_its_first_call_and_copies_have_their_own():
    model, batches = pair("gpt2", int8=True)[0], [torch.randint(100, (1, length)) for length in (1, 50, 7, 130) * 6]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda tokens: model(tokens).logits, batches))
    with torch.inference_mode():
        twin = pickle.loads(pickle.dumps(model))
        assert all(twin(tokens).logits.equal(each) for tokens, each in zip(batches, found, strict=True))
        assert is_fused(twin)
        assert twin.transformer.forward.model is twin.transformer


def test_gradients_from_the_embeddings_and_late_changes_of_attention_or_code_are_heeded():
    (fused, dense), tokens = pair("llama"), torch.randint(100, (1, 9))
    assert is_fused(fused)
    assert error(fused(tokens, is_causal=False).logits, dense(tokens, is_causal=False).logits) < 1e-4
    fused.enable_input_require_grads()
    assert fused(tokens).logits.requires_grad
    fused.disable_input_require_grads()
    assert is_fused(fused)
    for model in fused, dense:
        model.model.layers[0].mlp.forward = torch.zeros_like
    assert error(fused(tokens).logits, dense(tokens).logits) < 1e-4
