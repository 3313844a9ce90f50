"""`regrow.save`, and what loads its folders."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from run_cases import room_for
from safetensors.torch import load_file
from shipped_cases import MODELS, error, inputs_for, real_outputs, shipped, sparse_model
from squad_cases import tiny_model
from torch import nn

import regrow
from regrow.base.errors import InputError, RunError
from regrow.runs.shipped import _FORMAT
from regrow.runs.state_file import read_state, write_state
from regrow.sparse.int8 import Int8Embedding, Int8Linear
from regrow.sparse.pattern import Grid


class Mine(nn.Module):
    """With a tie, a layer that is held twice, a convolution, attention, and a buffer that the state dict lacks."""

    def __init__(self):
        super().__init__()
        self.embedding, self.conv, self.norm = nn.Embedding(30, 16), nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
        self.first = self.again = nn.Linear(16, 16)
        self.head = nn.Linear(16, 30, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.arange(16.0) / 9, persistent=False)

    def forward(self, tokens):
        x = self.norm(self.conv((self.embedding(tokens) + self.shift).mT[..., None]))[..., 0].mT
        return self.head(self.again(self.first(self.layer(x))))


@pytest.fixture
def mine():
    model = Mine()
    model.shift += 1
    regrow.sparsify(model, 0.5, block=4)
    return model.eval()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_any_module_is_filled_in_place_without_a_dense_weight(mine, tmp_path, monkeypatch, device, quantize):
    before, tokens = {key: value.clone() for key, value in mine.state_dict().items()}, torch.randint(30, (3, 7))
    folder = regrow.save(mine, tmp_path / "new/folder", quantize)
    torch.testing.assert_close(mine.state_dict(), before, rtol=0, atol=0)
    with torch.device(device):
        empty = Mine()
    expected = mine(tokens)
    with monkeypatch.context() as patch:
        patch.setattr(Grid, "to_dense", None)
        assert regrow.load(folder, model=empty) is empty
    assert error(empty(tokens), expected.detach()) <= (0.05 if quantize else 1e-6)
    if quantize:
        assert (type(empty.embedding), type(empty.head), type(empty.again)) == (Int8Embedding, Int8Linear, Int8Linear)
        assert empty.head.values is empty.embedding.values
        assert load_file(folder / "weights.safetensors")["conv.values"].dtype == torch.int8
    else:
        assert empty.head.weight is empty.embedding.weight
    assert regrow.load(regrow.save(empty, tmp_path / "again"), model=Mine())(tokens).equal(empty(tokens))


def test_a_folder_needs_the_right_instance(mine, tmp_path):
    folder, other = regrow.save(mine, tmp_path, "int8"), Mine()
    with pytest.raises(InputError, match=r"model=MyModel\(\)"):
        regrow.load(folder)
    other.extra = nn.LayerNorm(3)
    wider = Mine()
    wider.embedding = nn.Embedding(31, 16)
    for wrong, fault in (other, "Missing.*extra"), (wider, "shape"), (nn.Linear(2, 2), "no linear layer"):
        with pytest.raises(InputError, match=f"does not fit the model.*{fault}"):
            regrow.load(folder, model=wrong)
    with pytest.raises(InputError, match="no built-in task"):
        regrow.predict(folder, "a")


def test_equal_weights_are_stored_once_and_stay_apart(tmp_path):
    model = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4))
    loaded = regrow.load(regrow.save(model, tmp_path), model=nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4)))
    assert len(load_file(tmp_path / "weights.safetensors")) == 2
    loaded[0].weight.zero_()
    assert loaded[1].weight.all()


def test_a_weight_takes_two_bytes_in_int8_and_five_in_fp32(tmp_path):
    layer = regrow.SparseLinear(2000, 500, 0.1, bias=False)
    for quantize, size in ("int8", 2), (None, 5):
        stored = (regrow.save(layer, tmp_path / str(size), quantize) / "weights.safetensors").stat().st_size
        assert stored == pytest.approx(size * 100_000, abs=3000)


@pytest.mark.parametrize("name", MODELS)
def test_a_transformers_model_comes_back_by_load_and_by_from_pretrained(name, tmp_path):
    model, inputs = sparse_model(name, block=(4, 1)).requires_grad_(False), inputs_for(name)
    expected = real_outputs(model, inputs)
    assert error(real_outputs(shipped(model, tmp_path / "fp32"), inputs), expected) < 1e-5
    found = real_outputs(shipped(model, tmp_path / "int8", "int8"), inputs)
    assert 0 < error(found, expected) < 0.15
    again = type(model).from_pretrained(tmp_path / "int8")
    assert real_outputs(again, inputs).equal(found)
    assert not again.training
    body = transformers.AutoModel.from_pretrained(
        tmp_path / "fp32", **{"add_pooling_layer": False} if name in ("vit", "roberta") else {}
    )
    assert error(real_outputs(body, inputs), real_outputs(model.base_model, inputs)) < 1e-5


def test_pipelines_and_generation_settings_work_on_what_load_gives(tmp_path):
    model, tokenizer = sparse_model("gpt2"), tiny_model()[1]
    model.generation_config.update(max_new_tokens=3, suppress_tokens=[0, 1, 2, 3, 4, *range(len(tokenizer), 101)])
    folder = regrow.save(model, tmp_path, tokenizer=tokenizer)
    assert regrow.load(folder).generate(torch.tensor([[7, 8]])).shape == (1, 5)
    pipelines = [
        transformers.pipeline("text-generation", each, tokenizer=tokenizer) for each in (model, regrow.load(folder))
    ]
    pipelines.append(transformers.pipeline("text-generation", str(folder)))
    first, *others = (each("ann lives in", do_sample=False, max_new_tokens=4) for each in pipelines)
    assert others == [first, first]


def test_no_way_of_loading_or_saving_gives_random_weights(tmp_path):
    model = shipped(sparse_model("bert"), tmp_path / "folder", "int8")
    with pytest.raises(InputError, match="does not fit the model"):
        transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "folder")
    for save in model.save_pretrained, lambda to: regrow.export(model, to):
        with pytest.raises(InputError, match="cannot take int8 layers"):
            save(tmp_path / "other")
    (tmp_path / "t.csv").write_text("text,label\na,x\nb,y\n")
    with pytest.raises(InputError, match="is a shipped folder"):
        regrow.train(
            "text-classifier",
            {"model.pretrained": str(tmp_path / "folder"), "data.path": tmp_path / "t.csv", "out": tmp_path / "run"},
        )


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import regrow, sys; assert 'torch' not in sys.modules"])
def test_from_pretrained_works_once_regrow_is_imported_and_not_before(tmp_path, first):
    regrow.save(sparse_model("bert"), tmp_path, "int8")
    program = f"""
{first}
from transformers import AutoModelForSequenceClassification as Auto
try:
    Auto.from_pretrained({str(tmp_path)!r}, ignore_mismatched_sizes=True)
except (OSError, ValueError) as error:
    print("import-regrow" in str(error))
import regrow
print(type(Auto.from_pretrained({str(tmp_path)!r}).classifier).__name__)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["True"] * (not first) + ["Int8Linear"]


def test_outlying_inputs_of_an_output_layer_stay_in_floating_point(tmp_path):
    model, inputs = sparse_model("gpt2").requires_grad_(False), inputs_for("gpt2")
    model.transformer.ln_f.bias[[3, 17]] = 300
    loaded = shipped(model, tmp_path, "int8")
    assert loaded.lm_head.outliers.tolist() == [3, 17]
    ours, theirs = real_outputs(loaded, inputs), real_outputs(model, inputs)
    assert error(ours - theirs.mean(0), theirs - theirs.mean(0)) < 0.1


def test_any_damage_and_a_newer_format_are_named(tmp_path):
    whole = regrow.save(sparse_model("bert"), tmp_path / "whole", "int8")
    for file in ("regrow.json", "config.json", "weights.safetensors"):
        content = (whole / file).read_bytes()
        middle = len(content) // 2
        for damaged in (
            None,
            content[:middle],
            content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :],
        ):
            (whole / file).unlink() if damaged is None else (whole / file).write_bytes(damaged)
            with pytest.raises(InputError, match=f"is damaged: {file}"):
                regrow.load(whole)
        (whole / file).write_bytes(content)
    fields = {key: value for key, value in read_state(whole, _FORMAT).items() if key not in ("format", "sha256")}
    write_state(whole, fields, _FORMAT._replace(version=2))
    with pytest.raises(InputError, match=r"format 2.*upgrade regrow"):
        regrow.load(whole)


def test_it_is_written_whole_or_not_at_all_and_replaces_nothing(mine, tmp_path):
    (tmp_path / "clone/.git").mkdir(parents=True)
    for folder in "new", "clone":
        with pytest.raises(RunError, match="could not write"), room_for(2000):
            regrow.save(mine, tmp_path / folder)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "clone", tmp_path / "clone/.git"]
    regrow.save(mine, tmp_path / "clone")
    with pytest.raises(InputError, match="holds files already"):
        regrow.save(mine, tmp_path / "clone")
    with pytest.raises(InputError, match="give int8"):
        regrow.save(mine, tmp_path / "new", "int4")
    mine.first.values.data[0] = torch.nan
    with pytest.raises(InputError, match="first has weights that are NaN"):
        regrow.save(mine, tmp_path / "new", "int8")


def test_a_folder_of_format_1_gives_what_it_gave(tmp_path):
    """Never make it again. It is the run in data/format-1, exported with `--format sparse --quantize int8`."""
    folder = shutil.copytree(Path(__file__).parents[1] / "data/shipped-1", tmp_path / "folder")
    recorded = json.loads((folder / "regrow.json").read_text())["card"]["scores"]
    assert recorded["run"]["loss"] == pytest.approx(0.9722663, rel=1e-5)
    assert regrow.evaluate(folder)["results"][0]["val"] == pytest.approx(recorded["folder"], rel=1e-3)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_ties_are_those_that_were_saved_whatever_the_config_builds(kind, quantize, tmp_path):
    sizes = {"d_model": 16, "d_ff": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "vocab_size": 30}
    sizes |= {"num_layers": 1, "encoder_layers": 1, "decoder_layers": 1, "d_kv": 4}
    auto, tokens = transformers.AutoModelForSeq2SeqLM, torch.randint(3, 30, (2, 5))
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval().requires_grad_(False)
    if kind == "t5":
        model.lm_head.weight = nn.Parameter(torch.randn(30, 16), requires_grad=False)
    expected = model(tokens, decoder_input_ids=tokens).logits
    for loaded in shipped(model, tmp_path, quantize), auto.from_pretrained(tmp_path):
        assert error(loaded(tokens, decoder_input_ids=tokens).logits, expected) < (0.1 if quantize else 1e-6)
        assert quantize or (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == (kind == "bart")


def test_a_folder_loads_in_another_dtype_and_a_float_one_saves_as_a_plain_model(tmp_path):
    model, inputs = sparse_model("bert").requires_grad_(False), inputs_for("bert")
    halved = type(model).from_pretrained(regrow.save(model, tmp_path / "int8", "int8"), dtype=torch.bfloat16)
    assert halved(**inputs).logits.dtype == torch.bfloat16
    type(model).from_pretrained(regrow.save(model, tmp_path / "fp32")).save_pretrained(tmp_path / "dense")
    assert (
        error(type(model).from_pretrained(tmp_path / "dense")(**inputs).logits.detach(), model(**inputs).logits) < 1e-5
    )


def test_a_model_of_several_configs_that_was_in_bf16_loads_in_fp32(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32}, projection_dim=4)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "dense")
    loaded = shipped(
        transformers.CLIPModel.from_pretrained(tmp_path / "dense", dtype=torch.bfloat16), tmp_path / "folder"
    )
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.float32}
