"""`regrow export --format sparse` for each task, and `predict` and `eval` on its folders."""

import json
import shutil

import language_cases
import pretrain_cases
import pytest
import squad_cases
import torch
import transformers
from click.testing import CliRunner
from image_files import write_classes
from shipped_cases import sparse_model
from torch import nn
from training_cases import PLAIN_TAGGING, QUIET, tagger, train

import regrow
from regrow.base.errors import InputError
from regrow.cli.main import main
from regrow.sparse.int8 import Int8Linear


def text_case(folder):
    (table := folder / "t.csv").write_text("text,label\n" + "ann lives,a\nbob lives in oslo,b\nwhere,a\n" * 3)
    model = {"pretrained": str(squad_cases.model_folder(folder / "model"))}
    return {"task": "text", "model": model, "batch": {"size": 4}}, table, ["ann lives in lima", "bob"], {}


def squad_case(folder):
    questions = squad_cases.write_lines(folder / "q.jsonl", squad_cases.records()[:4])
    recipe = squad_cases.tiny_recipe(squad_cases.model_folder(folder / "model", "distilbert"), questions)
    return recipe, questions, ["Where does Ann live?"], {"context": "Ann lives in Oslo."}


def language_case(folder):
    (text := folder / "text.txt").write_text(language_cases.prose()[:4000], encoding="utf-8")
    return language_cases.tiny_recipe(text), text, ["The"], {"max_tokens": 5, "temperature": 0}


def llama_case(folder):
    recipe, *rest = language_case(folder)
    model = sparse_model("llama")
    model.save_pretrained(folder / "model")
    tokenizer = squad_cases.tiny_model()[1]
    tokenizer.add_special_tokens({"eos_token": "[SEP]"})
    tokenizer.save_pretrained(folder / "model")
    return recipe | {"model": {"pretrained": str(folder / "model"), "context": 16}}, *rest


def pretrain_case(folder):
    recipe = pretrain_cases.tiny_recipe(pretrain_cases.write_corpus(folder))
    (text := folder / "few.txt").write_text((folder / "text.txt").read_text()[:3000])
    return recipe, text, ["w10 w11"], {"output": "encoder"}


def resnet_case(folder):
    images = write_classes(folder / "pets", {"ant": 3, "bee": 3}, size=(32, 32))
    picture = shutil.copy(next(images.glob("ant/*")), folder.parent)
    return {"task": "image", "model": {"name": "resnet8"}, "batch": {"size": 4}}, images, [picture], {}


def vit_case(folder):
    recipe, *rest = resnet_case(folder)
    sparse_model("vit").save_pretrained(folder / "model")
    kind = getattr(transformers, "ViTImageProcessorPil", None) or transformers.ViTImageProcessor
    kind(size={"height": 16, "width": 16}).save_pretrained(folder / "model")
    return recipe | {"model": {"pretrained": str(folder / "model")}}, *rest


def numbers_in(value):
    if isinstance(value, dict | list):
        return [each for part in (value.values() if isinstance(value, dict) else value) for each in numbers_in(part)]
    return value.flatten().tolist() if isinstance(value, torch.Tensor) else [value]


@pytest.mark.parametrize(
    "case", [text_case, squad_case, language_case, llama_case, pretrain_case, resnet_case, vit_case]
)
def test_a_moved_folder_gives_the_runs_answers_and_scores_with_nothing_else(case, tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    (work := tmp_path / "work").mkdir()
    recipe, data, inputs, options = case(work)
    settings = {"data.path": data, "data.val_path": data, "train.steps": 3, "sparsity.density": 0.3}
    run = train(recipe, work / "run", settings)
    expected = regrow.predict(run["out"], inputs, **options)["results"]
    for quantize in None, "int8":
        regrow.export(run["out"], work / "folder", format="sparse", quantize=quantize).rename(tmp_path / str(quantize))
    data = shutil.move(data, tmp_path)
    shutil.rmtree(work)

    for file in (*tmp_path.glob("None/**/*.*"), *tmp_path.glob("int8/**/*.*")):
        assert str(tmp_path).encode() not in file.read_bytes(), file
    found = regrow.predict(tmp_path / "None", inputs, **options)["results"]
    assert numbers_in(found) == pytest.approx(numbers_in(expected), abs=1e-4)
    assert len(regrow.predict(tmp_path / "int8", inputs, **options)["results"]) == len(expected)
    given = QUIET | {"data.path": data, "data.val_path": data}
    exact, rounded = (regrow.evaluate(tmp_path / name, given)["results"][0]["val"] for name in ("None", "int8"))
    assert exact == pytest.approx(run["val"], rel=1e-4)
    assert rounded["loss"] == pytest.approx(run["val"]["loss"], rel=0.02)
    card = json.loads((tmp_path / "int8/regrow.json").read_text())["card"]
    assert card["scores"] == {"run": pytest.approx(exact), "folder": pytest.approx(rounded)}
    assert (card["quantize"], card["density"]) == ("int8", pytest.approx(0.3, abs=0.02))
    assert f"| Validation loss | {exact['loss']:.5g} |" in (tmp_path / "None/README.md").read_text()
    if case is vit_case:
        pipeline = transformers.pipeline(
            "image-classification", regrow.load(tmp_path / "None"), image_processor=str(tmp_path / "None")
        )
        assert pipeline(inputs[0])[0]["score"] == pytest.approx(expected[0]["top"][0]["probability"], abs=0.02)


def with_an_outlier(config):
    """The second layer's input has one huge feature, which its weights ignore."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)).requires_grad_(False)
    model[0].bias[0], model[1].weight[:, 0] = 1000, 0
    model[2].weight *= 30
    rows = torch.randn(64, 8)
    data = [*zip(rows, model(rows).argmax(1), strict=True)]
    return regrow.Task(model.requires_grad_(), data, data, nn.functional.cross_entropy)


def test_the_layer_that_int8_would_spoil_stays_in_floating_point(tmp_path):
    task = f"{__file__}:with_an_outlier"
    run = train(task, tmp_path / "run", {"train.steps": 1, "optimizer.lr": 1e-12})
    with pytest.raises(InputError, match="--trust-code"):
        regrow.export(run["out"], tmp_path / "folder", format="sparse", quantize="int8")
    folder = regrow.export(run["out"], tmp_path / "folder", format="sparse", quantize="int8", trust_code=True)
    model = regrow.load(folder, model=with_an_outlier(None).model)
    assert type(model[1]) is nn.Linear
    assert Int8Linear in map(type, model)
    with pytest.raises(InputError, match="--task"):
        regrow.evaluate(folder)
    val = regrow.evaluate(folder, {"task": task})["results"][0]["val"]
    assert val["loss"] == pytest.approx(run["val"]["loss"], rel=0.01, abs=0.005)


def test_a_users_task_ships_without_running_or_naming_its_code(tmp_path):
    run, tokens = (
        train(PLAIN_TAGGING, tmp_path / "run", {"sparsity.density": 0.5, "data.args.file": "acme.csv"}),
        torch.randint(5, (2, 6)),
    )
    folder = regrow.export(run["out"], tmp_path / "folder", format="sparse")
    assert not any(word in (folder / "regrow.json").read_text() for word in ("training_cases", "acme"))
    expected = regrow.load(run["out"], trust_code=True)(tokens)
    for source in folder, run["out"]:
        assert regrow.load(source, model=tagger(False))(tokens).equal(expected)


def test_the_commands_and_a_run_whose_data_is_gone(tmp_path):
    recipe, data, inputs, _ = text_case(tmp_path)
    run, folder = (
        train(recipe, tmp_path / "run", {"data.path": data, "train.steps": 2})["out"],
        str(tmp_path / "folder"),
    )
    data.unlink()

    def command(*words):
        return CliRunner().invoke(main, words, catch_exceptions=False)

    assert "--format sparse" in command("export", run, "--quantize", "int8", "--to", folder).stderr
    assert "not scored" in command("export", run, "--format", "sparse", "--quantize", "int8", "--to", folder).stderr
    assert command("predict", folder, inputs[0]).stdout.startswith(f"{inputs[0]}: ")
    assert "give data.path" in command("eval", folder).stderr
    for words in ("export", folder, "--to", f"{folder}.onnx"), ("prune", folder, "--density", "0.1"):
        assert "is a shipped folder" in " ".join(command(*words).stderr.split())
    again = regrow.save(regrow.load(run), tmp_path / "again", "int8")
    assert regrow.predict(again, inputs)["results"] == regrow.predict(folder, inputs)["results"]
