import math
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from language_cases import everything, prose, tiny_recipe
from tokenizers import Tokenizer, processors
from torch import nn

import regrow
from regrow.base.errors import InputError
from regrow.runs.checkpoint import read_trained
from regrow.tasks.language.predict import generate
from regrow.tasks.language.task import make
from regrow.tasks.language.tokenizer import train_bpe
from regrow.tasks.recipes import resolve

SIZES = {"vocab_size": 288, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 32, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1}
MODELS = {
    "gpt2": {"attn_pdrop": 0.1},
    "llama": GROUPED,
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "mistral": GROUPED | {"sliding_window": 10},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "gemma2": GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0},
}
LAYERS = ["embedding", "layer0", "layer1", "head"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose(), encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def saved(tmp_path):
    """Saves a random model with a tokenizer. Llama's starts every text with <s>."""

    def saved(kind, **changes):
        backend = Tokenizer.from_str(train_bpe([prose()], 280).decode())
        backend.add_special_tokens(["<s>"])
        if kind == "llama":
            backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 280)])
        marks = {"bos_token": "<s>", "eos_token": "<|endoftext|>"}
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **marks).save_pretrained(tmp_path / kind)
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | changes, **MODELS[kind])
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / kind)
        return tmp_path / kind

    return saved


def recipe(text, source, **sections):
    return tiny_recipe(text, **{"model": {"pretrained": str(source), "context": 16, "vocab_chunks": 2}} | sections)


def task_of(text, source, overrides=None):
    return make(resolve(recipe(text, source), overrides or {}).config, {})


def theirs(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", MODELS)
def test_the_blocks_give_the_loss_and_the_gradients_of_transformers(saved, text, kind):
    folder = saved(kind)
    task, (model, _) = task_of(text, folder, {"data.lead_in": 0}), theirs(folder)
    assert list(task.blocks) == (LAYERS if kind in ("gpt2", "llama", "qwen2") else ["model"])
    tokens, targets = task.train.fetch(torch.arange(3), 0)
    whole = torch.cat([tokens, targets.tokens[:, -1:]], 1)
    expected = model(whole, labels=whole).loss
    logits = nn.Sequential(*task.blocks.values())(tokens)
    assert hasattr(logits, "features") == (kind != "gemma2")
    loss = task.loss(logits, targets)
    torch.testing.assert_close(loss, expected)
    found = dict(
        zip(dict(task.model.named_parameters()), torch.autograd.grad(loss, [*task.model.parameters()]), strict=True)
    )
    expected.backward()
    torch.testing.assert_close(
        found, {name: each.grad for name, each in model.named_parameters()}, atol=1e-4, rtol=1e-3
    )


def test_documents_are_marked_as_the_model_expects(saved, text, tmp_path):
    (tmp_path / "val.jsonl").write_text('{"text": "the sparse"}\n{"text": "grows"}\n')
    folder = saved("llama")
    tokenizer = theirs(folder)[1]
    expected = [*tokenizer("the sparse").input_ids, tokenizer.eos_token_id, *tokenizer("grows").input_ids]
    task = task_of(text, folder, {"data.val_path": str(tmp_path / "val.jsonl"), "model.context": 32})
    tokens, _ = everything(task.val)
    assert expected.count(tokenizer.bos_token_id) == 2
    assert tokens[0, : len(expected)].tolist() == expected


def test_eval_of_a_recipe_gives_the_perplexity_of_a_pretrained_model(saved, tmp_path):
    (tmp_path / "val.txt").write_text("the sparse grows again")
    folder = saved("gpt2")
    model, tokenizer = theirs(folder)
    tokens = torch.tensor([[tokenizer.eos_token_id, *tokenizer("the sparse grows again").input_ids]])
    given = {"model": {"pretrained": str(folder), "context": 32}, "data": {"val_path": str(tmp_path / "val.txt")}}
    [result] = regrow.evaluate({"task": "language", **given})["results"]
    assert result["val"]["perplexity"] == pytest.approx(math.exp(model(tokens, labels=tokens).loss.item()), rel=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama", pytest.param("qwen2", marks=pytest.mark.slow)])
def test_a_pruned_run_needs_only_its_checkpoint_to_load_sample_and_export(saved, text, tmp_path, kind):
    folder, run = saved(kind), tmp_path / "run"
    trained = regrow.train(recipe(text, folder, out=str(run)))
    shutil.rmtree(folder)
    model, tokenizer = theirs(regrow.export(run, tmp_path / "hf", format="hf"))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (kind != "llama")
    assert model.lm_head.weight.all()
    inner = [each for name, each in model.named_parameters() if each.ndim == 2 and ".1." in name]
    assert [float((each != 0).float().mean()) for each in inner] == pytest.approx([0.3] * len(inner), abs=0.01)
    prompt = tokenizer("the sparse", return_tensors="pt").input_ids
    torch.testing.assert_close(regrow.load(run)(prompt).logits, model(prompt).logits, atol=1e-4, rtol=1e-4)
    greedy = model.generate(prompt, max_new_tokens=6, do_sample=False)[0]
    [result] = regrow.predict(run, "the sparse", max_tokens=6, temperature=0)["results"]
    assert "the sparse" + result["text"] == tokenizer.decode(greedy, skip_special_tokens=True)
    for source in (run, recipe(text, run, sparsity=None)):
        assert regrow.evaluate(source)["results"][-1]["val"]["loss"] == pytest.approx(trained["val"]["loss"])


def test_a_pruned_student_of_fewer_layers_learns_from_the_whole_model(saved, text, tmp_path):
    folder, run = saved("qwen2", num_hidden_layers=4), tmp_path / "run"
    task, model = task_of(text, folder, {"model.keep_layers": 2}), theirs(folder)[0]
    assert list(task.blocks) == LAYERS
    assert task.model.model.layers[1].mlp.up_proj.weight.equal(model.model.layers[3].mlp.up_proj.weight)

    def distance(steps):
        given = {"model.keep_layers": 2, "sparsity.init": "sparsegpt", "sparsity.calibration": 4, "train.steps": steps}
        regrow.train(
            recipe(text, folder, distill={"teacher": str(folder), "blocks": 0}), given | {"out": f"{run}{steps}"}
        )
        tokens = everything(task.val)[0]
        logs = [each(tokens).logits.log_softmax(-1) for each in (regrow.load(f"{run}{steps}"), model)]
        return F.kl_div(*logs, log_target=True, reduction="sum").item()

    assert distance(15) < 0.9 * distance(0)


@pytest.mark.parametrize("fewer", [False, True])
def test_a_run_of_the_built_in_model_is_pruned_with_itself_as_teacher(text, tmp_path, fewer):
    source, out = str(tmp_path / "dense"), str(tmp_path / "pruned")
    regrow.train(tiny_recipe(text, sparsity=None, out=source))
    start = {"model.pretrained": source, "model.keep_layers": 1} if fewer else {"train.start_from": source}
    given = tiny_recipe(text, sparsity={"density": 0.5, "method": "static"}, distill={"teacher": source}, out=out)
    regrow.train(given, start | {"optimizer.lr": 1e-6})
    dense, pruned = regrow.load(source), regrow.load(out)
    regrow.densify(pruned)
    assert len(pruned) == (3 if fewer else 4)
    weight = pruned.layer0.ffn_in.weight
    assert (weight != 0).sum() == weight.numel() // 2
    torch.testing.assert_close(weight, dense.layer0.ffn_in.weight * (weight != 0), atol=1e-4, rtol=0)


def test_sampling_reads_each_token_once(saved):
    model, read = theirs(saved("llama"))[0], []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].shape[1]))
    tokens = generate(model, [5, 6, 7], 16, temperature=0, top_k=None, generator=torch.Generator())
    for _ in range(4):
        next(tokens)
    assert read == [3, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_two_stages_and_a_resume_end_on_the_same_bits(saved, text, tmp_path, kind):
    given = recipe(text, saved(kind), checkpoint={"every": 3, "keep": 9})
    if kind == "qwen2":
        given["distill"] = {"teacher": str(shutil.copytree(tmp_path / kind, tmp_path / "teacher")), "labels": 1}
    alone = regrow.train(given, {"out": str(tmp_path / "alone")})
    staged = regrow.train(given, {"out": str(tmp_path / "staged"), "layout.stages": 2})
    assert (staged["weights_sha256"], staged["val"]) == (alone["weights_sha256"], alone["val"])
    shutil.rmtree(tmp_path / kind)
    assert resumed(given, tmp_path / "again", tmp_path / "alone")["weights_sha256"] == alone["weights_sha256"]


def resumed(given, out, run):
    """A copy of the run, trained again from its checkpoint before the last."""
    shutil.copytree(run, out)
    shutil.rmtree(read_trained(out).path)
    assert read_trained(out).step == 3
    return regrow.train(given, {"out": str(out)})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_onnx_gives_the_logits(saved, text, tmp_path, kind):
    onnxruntime = pytest.importorskip("onnxruntime")
    regrow.train(recipe(text, saved(kind), out=str(tmp_path / "run")))
    session = onnxruntime.InferenceSession(regrow.export(tmp_path / "run", tmp_path / "model.onnx"))
    tokens = torch.arange(21).view(3, 7)
    [logits] = session.run(["logits"], {"input_ids": tokens.numpy()})
    expected = regrow.load(tmp_path / "run")(tokens).logits
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-3, rtol=1e-3)


def test_a_run_of_the_built_in_model_brings_its_sizes_tokenizer_and_pattern(text, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    trained = regrow.train(tiny_recipe(text, out=str(first)), {"data.tokenizer": "bpe", "data.vocab_size": 280})
    given = recipe(text, first, model={"pretrained": str(first), "context": 12}, sparsity=None)
    assert regrow.evaluate(given)["results"][0]["val"]["loss"] == pytest.approx(trained["val"]["loss"])
    with pytest.raises(InputError, match=r"model.width is 32, and model.pretrained .* has width 16"):
        task_of(text, first, {"model.width": 32})

    regrow.train(given | {"sparsity": {"density": 0.1}}, {"out": str(tmp_path / "sparser")})
    given |= {"checkpoint": {"every": 3, "keep": 9}}
    whole = regrow.train(given, {"out": str(second)})
    before, kept, fewer = (regrow.load(run).layer0.ffn_in.positions for run in (first, second, tmp_path / "sparser"))
    assert kept.equal(before)
    assert len(fewer) == pytest.approx(len(before) / 3, abs=1)
    shutil.rmtree(first)
    assert resumed(given, tmp_path / "again", second)["weights_sha256"] == whole["weights_sha256"]
    assert regrow.predict(second, "the", max_tokens=2, temperature=0)["results"][0]["tokens"] == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.depth": 3}, "model.depth is 3, and .* does not take it"),
        ({"model.dropout": 0.2}, "model.dropout is 0.2"),
        ({"model.context": 33}, "model.context is 33, and .* has 32 positions"),
        ({"data.tokenizer": "bpe"}, "brings its own tokenizer"),
    ],
)
def test_settings_that_a_pretrained_model_cannot_follow_are_refused(saved, text, overrides, message):
    with pytest.raises(InputError, match=message):
        task_of(text, saved("gpt2"), overrides)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("bert", "an encoder"), ("bart", "a sequence-to-sequence model"), ("vit", "no language model")],
)
def test_other_kinds_of_model_are_refused(text, tmp_path, kind, message):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
    with pytest.raises(InputError, match=f"is {message} .{kind}.; give a causal model"):
        task_of(text, tmp_path / kind)


def test_a_model_that_sees_later_tokens_is_refused(saved, text):
    folder = saved("llama")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.is_causal = False
    config.save_pretrained(folder)
    with pytest.raises(InputError, match="attends to later tokens"):
        task_of(text, folder)
