import json
import math

import pytest
import torch
import torch.nn.functional as F
from language_cases import everything, prose, reference_logits, tiny_recipe
from safetensors.torch import load_file

import regrow
from regrow.runs.checkpoint import read_checkpoint
from regrow.tasks.language.model import transformer
from regrow.tasks.language.task import make
from regrow.tasks.recipes import resolve

LINEAR = ["attention.qkv", "attention.out", "ffn_in", "ffn_out"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose(), encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def train(text, tmp_path):
    def train(name="run", overrides=None, **arguments):
        return regrow.train(tiny_recipe(text), {"out": str(tmp_path / name), **(overrides or {})}, **arguments)

    return train


def dense_weights(run):
    return load_file(regrow.export(run, run.with_suffix(".safetensors")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"replicas": 2}, id="2x1"),
        pytest.param({"stages": 2}, id="1x2"),
        pytest.param({"replicas": 2, "stages": 2, "shard_optimizer": True, "recompute": True}, id="2x2"),
    ],
)
def test_every_layout_ends_on_the_same_bits(train, tmp_path, layout):
    alone = train()
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if line.get("regrowth", {}).get("moved")] == [2, 4]
    result = train("spread", {f"layout.{key}": value for key, value in layout.items()})
    assert (result["weights_sha256"], result["val"]) == (alone["weights_sha256"], alone["val"])


def test_a_run_resumes_with_its_own_tokenizer_after_its_text_has_moved(train, text, tmp_path):
    bpe = {"data.tokenizer": "bpe", "data.vocab_size": 280}
    unbroken = train("unbroken", bpe)
    (tmp_path / "tokenizer.json").write_bytes(read_checkpoint(tmp_path / "unbroken").files["tokenizer.json"])
    named = {"data.tokenizer": str(tmp_path / "tokenizer.json")}
    train("stopped", named, stop_at=3)
    (tmp_path / "tokenizer.json").unlink()
    moved = {"data.path": str(text.rename(tmp_path / "moved.txt"))}
    assert train("stopped", named | moved)["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.parametrize("block", [1, 4])
def test_the_dense_export_gives_the_same_logits(train, text, tmp_path, block):
    train(overrides={"sparsity.block": block, "model.bias": True})
    section = resolve(tiny_recipe(text), {"model.bias": True}).config.model
    checkpoint, weights = read_checkpoint(tmp_path / "run"), dense_weights(tmp_path / "run")
    assert set(checkpoint.sparse) == {f"layer{index}.{name}" for index in (0, 1) for name in LINEAR}

    dense = transformer(section, 256).eval()
    dense.load_state_dict(weights)
    tokens = torch.randint(256, (3, 12))
    logits = regrow.load(tmp_path / "run")(tokens)
    torch.testing.assert_close(logits, dense(tokens))
    torch.testing.assert_close(logits, reference_logits(weights, tokens, heads=2))


def test_the_report_follows_from_the_logits_and_the_true_bytes(train, text, tmp_path):
    settings = {"data.val_path": str(text), "data.tokenizer": "bpe", "data.vocab_size": 280, "train.steps": 20}
    val = train(overrides=settings)["val"]
    inputs, targets = everything(make(resolve(tiny_recipe(text), settings).config, {}).val)
    logits = reference_logits(dense_weights(tmp_path / "run"), inputs, heads=2)
    nats = F.cross_entropy(logits.mT, targets.tokens, reduction="sum").item()
    count, right = (targets.tokens != -100).sum().item(), (logits.argmax(-1) == targets.tokens).sum().item()
    assert right > 0
    expected = {
        "count": count,
        "loss": nats / count,
        "perplexity": math.exp(nats / count),
        "bits_per_byte": nats / math.log(2) / text.stat().st_size,
        "accuracy": right / count,
    }
    assert val == pytest.approx(expected, rel=1e-5)


def test_a_step_of_sgd_equals_plain_pytorch(train, text, tmp_path):
    settings = {"sparsity": None, "model.dropout": 0, "data.shuffle": False, "train.steps": 1}
    settings |= {"optimizer.name": "sgd", "optimizer.lr": 1, "optimizer.weight_decay": 0, "optimizer.clip_norm": None}
    train("before", settings | {"optimizer.lr": 0})
    train("after", settings)
    before, after = dense_weights(tmp_path / "before"), dense_weights(tmp_path / "after")
    del before["head.weight"]
    inputs, targets = make(resolve(tiny_recipe(text), settings).config, {}).train.fetch(torch.arange(7), 0)
    weights = {name: weight.requires_grad_() for name, weight in before.items()}
    F.cross_entropy(reference_logits(weights, inputs, heads=2).mT, targets.tokens).backward()
    for name, weight in weights.items():
        torch.testing.assert_close(after[name], weight.detach() - weight.grad)


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-mixed", "bf16", "fp16"])
def test_16_bit_runs_learn_as_fp32_does(train, mode):
    exact, found = train("fp32"), train(mode, {"precision.mode": mode, "precision.loss_scale": 128})
    assert exact["val"]["loss"] < math.log(256) - 0.2
    assert found["val"]["loss"] == pytest.approx(exact["val"]["loss"], abs=0.05)


@pytest.mark.parametrize(
    ("settings", "sparse"),
    [
        ({"sparsity.exclude": "*.attention"}, ["ffn_in", "ffn_out"]),
        ({"sparsity.density": None, "sparsity.layers": {"*.ffn_in": 0.5}}, ["ffn_in"]),
        ({"sparsity.density": 0.8, "sparsity.distribution": "erk"}, ["attention.qkv", "ffn_in", "ffn_out"]),
        ({"sparsity.init": "magnitude"}, LINEAR),
    ],
)
def test_sparsity_can_be_given_to_some_layers_or_from_dense_weights(train, tmp_path, settings, sparse):
    train(overrides=settings)
    assert set(read_checkpoint(tmp_path / "run").sparse) == {f"layer{i}.{name}" for i in (0, 1) for name in sparse}


def test_a_sample_shows_the_prediction_beside_its_target(text):
    task = make(resolve(tiny_recipe(text, sparsity=None)).config, {})
    (output, targets), model = task.val.fetch(torch.tensor([1]), 0), task.model.eval()
    likeliest = bytes(model(output).argmax(-1)[0, 2:].tolist())
    for block in task.blocks.values():
        output = block(output)
    shown = task.decode(output, targets)
    assert shown["prediction"] == likeliest.replace(b"\xff", b"").decode(errors="replace")
    assert shown["target"] == bytes(targets.tokens[0, 2:].tolist()).decode(errors="replace")


@pytest.mark.parametrize("recipe", ["lm-rigl", "lm-dense"])
def test_the_small_recipes_need_no_data(recipe, tmp_path):
    small = {"model.width": 24, "model.depth": 1, "train.steps": 2, "data.holdout": 0.001, "compute.threads": 1}
    assert regrow.train(recipe, small | {"out": str(tmp_path)})["finished"]


def test_the_full_size_recipe_asks_for_its_data(tmp_path):
    with pytest.raises(regrow.InputError, match=r"wikitext-103-raw.* does not exist"):
        regrow.train("wikitext103-rigl", {"out": str(tmp_path), "compute.threads": 1})
