import json
import logging.handlers
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from run_cases import checkpoint_at, make_run, room_for, saved, snapshot
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import regrow
from regrow.base.errors import InputError, RunError
from regrow.jobs.export import export
from regrow.model.hub.bert import SPECIAL_TOKENS, word_pieces
from regrow.sparse.sparsify import sparsify
from regrow.sparse.stored import describe


def plain_model():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Linear(10, 6), nn.Linear(6, 9))
    model[4].weight = model[0].weight
    return model.eval()


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run", checkpoint_at(1), checkpoint_at(2))


@pytest.mark.parametrize("block", [1, [4, 1], 4])
def test_the_plain_model_loads_it_strictly_and_no_code_is_imported(tmp_path, block):
    sparse = plain_model()
    sparsify(sparse, 0.4, block=block, exclude=["4"])
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    config = {"task": f"{tmp_path}/mine.py:make"}
    run = make_run(
        tmp_path / "run", checkpoint_at(1, config=config, model=sparse.state_dict(), sparse=describe(sparse))
    )

    dense = plain_model()
    dense.load_state_dict(load_file(export(run, tmp_path / "dense.safetensors")), strict=True)
    torch.testing.assert_close(dense(torch.arange(9)), sparse(torch.arange(9)))
    assert dense[1].weight.count_nonzero() == sparse[1].nonzeros


def test_a_pattern_out_of_range_is_refused(tmp_path):
    sparse = plain_model()
    sparsify(sparse, 0.4, exclude=["4"])
    model = sparse.state_dict() | {"1.positions": sparse[1].positions + 60}
    with pytest.raises(InputError, match=r"1\.positions"):
        export(make_run(tmp_path / "run", checkpoint_at(1, model=model, sparse=describe(sparse))), tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_the_destination_is_a_file_or_a_folder(run, tmp_path):
    assert export(run, tmp_path) == tmp_path / "model.safetensors"
    assert export(run, f"{tmp_path}/step-00000002/") == tmp_path / "step-00000002/model.safetensors"
    assert load_file(export(run, run / "new/weights"))["weight"][0, 0] == 2
    assert load_file(export(saved(run, 1), run / "new/weights"))["weight"][0, 0] == 1


@pytest.mark.parametrize(
    "to", ["config.yaml", "result.json", "checkpoints", "checkpoints/step-00000001", "../link/model.safetensors"]
)
def test_a_runs_own_files_are_never_overwritten(run, to):
    (run.parent / "link").symlink_to(saved(run, 2))
    before = snapshot(run)
    with pytest.raises(InputError, match="a run's own files"):
        export(run, run / to)
    assert snapshot(run) == before


def test_an_unknown_format_and_an_impossible_destination_are_refused(run, tmp_path):
    with pytest.raises(InputError, match="did you mean 'safetensors'"):
        export(run, tmp_path, format="safetensor")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not an ordinary file"):
        export(run, tmp_path / "pipe")
    with pytest.raises(InputError, match="cannot write"):
        export(run, tmp_path / "pipe/weights")


def test_a_failed_export_leaves_the_earlier_one(run, tmp_path):
    file = export(run, tmp_path / "out/weights")
    make_run(run, checkpoint_at(3, model={"weight": torch.zeros(10**6)}))
    with pytest.raises(RunError, match="could not write"), room_for(2 * 10**6):
        export(run, file)
    assert list(file.parent.iterdir()) == [file]
    assert load_file(file)["weight"][0, 0] == 2


OWN_TASK = """
import torch, transformers, regrow

class Mine(transformers.GPT2LMHeadModel):
    pass

def make(config):
    model = Mine.from_pretrained(config.model.pretrained)
    return regrow.Task(model, [{"input_ids": row, "labels": row} for row in torch.randint(8, (4, 6))])

def make_classifier(config):
    model = transformers.GPT2ForSequenceClassification.from_pretrained(config.model.pretrained, pad_token_id=0)
    rows = [{"input_ids": row, "labels": torch.tensor(1)} for row in torch.randint(1, 8, (4, 6))]
    return regrow.Task(model, rows, rows)

def make_plain(config):
    return regrow.Task(torch.nn.Linear(2, 2), [(torch.ones(2), 0)], loss=torch.nn.functional.cross_entropy)
"""


def train_own(folder, function, **sections):
    (folder / "mine.py").write_text(OWN_TASK)
    quiet = {"out": str(folder / "run"), "compute": {"threads": 1}, "log": {"level": "warning"}}
    regrow.train({"task": f"{folder}/mine.py:{function}", "optimizer": {"lr": 0.1}, **quiet, **sections})
    return folder / "run"


@pytest.fixture(scope="module")
def gpt2_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder / "start")
    word_pieces([*SPECIAL_TOKENS, "a", "b", "c"]).save_pretrained(folder / "start")
    return train_own(folder, "make", model={"pretrained": str(folder / "start")}, sparsity={"density": 0.5})


def test_transformers_loads_a_users_own_sparse_model_with_its_tokenizer(gpt2_run, tmp_path):
    with pytest.raises(InputError, match="--trust-code"):
        export(gpt2_run, tmp_path / "hf", format="hf")
    assert not any(tmp_path.iterdir())

    folder = export(gpt2_run, tmp_path / "new/hf", format="hf", trust_code=True)
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]
    assert model.lm_head.weight is model.transformer.wte.weight
    dense = load_file(export(gpt2_run, tmp_path / "dense.safetensors"))
    torch.testing.assert_close(dict(model.state_dict()), dense, rtol=0, atol=0)
    assert model.transformer.h[0].mlp.c_fc.weight.count_nonzero() == 128

    tokens = AutoTokenizer.from_pretrained(folder)("c a", return_tensors="pt")["input_ids"]
    assert tokens.tolist() == [[2, 7, 5, 3]]
    sparse = regrow.load(gpt2_run, trust_code=True)
    torch.testing.assert_close(model(tokens).logits, sparse(tokens).logits)
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def test_a_trained_head_is_not_called_newly_initialized(gpt2_run, tmp_path, monkeypatch):
    heard = logging.handlers.BufferingHandler(1000)
    monkeypatch.setattr(transformers.utils.logging.get_logger(), "handlers", [heard])
    run = train_own(tmp_path, "make_classifier", model={"pretrained": str(gpt2_run.parent / "start")})
    assert any("score.weight" in record.getMessage() for record in heard.buffer)  # it is true before training
    heard.flush()
    export(run, tmp_path / "hf", format="hf", trust_code=True)
    regrow.evaluate(run, trust_code=True)
    assert not any("score.weight" in record.getMessage() for record in heard.buffer)


def test_a_folder_holds_no_path_of_this_machine(gpt2_run, tmp_path):
    start = shutil.copytree(gpt2_run.parent / "start", tmp_path / "start")
    noted = {"name_or_path": str(start), "special_tokens_map_file": str(start / "special_tokens_map.json")}
    file = start / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | noted))  # as transformers 4 saved them
    run = train_own(tmp_path, "make", model={"pretrained": str(start)})
    folder = export(run, tmp_path / "hf", format="hf", trust_code=True)
    assert [file.name for file in folder.iterdir() if bytes(tmp_path) in file.read_bytes()] == []
    assert AutoTokenizer.from_pretrained(folder)("c a")["input_ids"] == [2, 7, 5, 3]


def test_a_module_is_exported_and_stays_sparse(tmp_path):
    sparse, dense = plain_model(), plain_model()
    sparsify(sparse, 0.4, exclude=["4"])
    dense.load_state_dict(load_file(export(sparse, tmp_path)), strict=True)
    torch.testing.assert_close(dense(torch.arange(9)), sparse(torch.arange(9)))
    assert isinstance(sparse[1], regrow.SparseLinear)
    for source, format, reason in [
        (sparse, "hf", "not a transformers"),
        (sparse, "onnx", "example="),
        ({}, None, "dict"),
    ]:
        with pytest.raises(InputError, match=reason):
            export(source, tmp_path / "other", format=format)


def test_transformers_loads_an_exported_module(gpt2_run, tmp_path):
    sparse, tokens = GPT2LMHeadModel.from_pretrained(gpt2_run.parent / "start"), torch.tensor([[2, 7, 5]])
    sparsify(sparse, 0.5)
    dense = AutoModelForCausalLM.from_pretrained(export(sparse, tmp_path, format="hf"))
    torch.testing.assert_close(dense(tokens).logits, sparse(tokens).logits)


def test_a_folder_is_filled_only_if_it_is_empty_but_for_hidden_files(gpt2_run, tmp_path):
    (tmp_path / ".gitattributes").write_text("mine")
    export(gpt2_run, tmp_path, format="hf", trust_code=True)
    assert [(path.name, path.read_text()) for path in tmp_path.glob(".*")] == [(".gitattributes", "mine")]
    assert (tmp_path / "model.safetensors").exists()

    before = snapshot(tmp_path), snapshot(gpt2_run)
    refused = {
        tmp_path: "holds files already, such as config.json",
        tmp_path / "config.json": "Not a directory",
        gpt2_run / "checkpoints/new": "a run's own files",
    }
    for to, reason in refused.items():
        with pytest.raises(InputError, match=reason):
            export(gpt2_run, to, format="hf", trust_code=True)
    assert (snapshot(tmp_path), snapshot(gpt2_run)) == before


@pytest.mark.parametrize("to", ["", "new"])
def test_a_failed_export_of_a_folder_leaves_nothing(gpt2_run, tmp_path, to):
    with pytest.raises(RunError, match="could not write"), room_for(2000):
        export(gpt2_run, tmp_path / to, format="hf", trust_code=True)
    assert not any(tmp_path.iterdir())


def test_other_models_are_pointed_to_safetensors(run, tmp_path_factory):
    for other in (run, train_own(tmp_path_factory.mktemp("plain"), "make_plain")):
        with pytest.raises(InputError, match="not a transformers model; use --format safetensors"):
            export(other, other.parent / "hf", format="hf", trust_code=True)


def test_transformers_labels_an_image_as_the_run_does(tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.5, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "start")
    processor = '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    (tmp_path / "start/preprocessor_config.json").write_text(processor)
    for seed, name in enumerate(["cat", "dog", "emu"]):
        (tmp_path / "images" / name).mkdir(parents=True)
        pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(image := tmp_path / "images" / name / "1.png")
    places = {"model.pretrained": "start", "data.path": "images", "data.val_path": "images", "out": "run"}
    recipe = {"task": "image", "sparsity": {"density": 0.5}, "compute": {"threads": 1}}
    regrow.train(recipe, {key: str(tmp_path / name) for key, name in places.items()})

    folder = export(tmp_path / "run", tmp_path / "hf", format="hf")
    model, found = transformers.AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(Image.open(image), return_tensors="pt")
    theirs = dict(zip(model.config.id2label.values(), model(**inputs).logits[0].softmax(0).tolist(), strict=True))
    [ours] = regrow.predict(tmp_path / "run", [image])["results"]
    assert theirs == pytest.approx({each["label"]: each["probability"] for each in ours["top"]}, abs=1e-4)


def test_the_plain_model_loads_the_export_of_a_compiled_one(tmp_path):
    model = plain_model()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model[1] = inner = torch.compile(model[1], backend="eager")
    dense = plain_model()
    dense.load_state_dict(load_file(export(nn.DataParallel(torch.compile(model, backend="eager")), tmp_path / "m")))
    torch.testing.assert_close(dense.state_dict(), weights, rtol=0, atol=0)
    assert model[1] is inner
