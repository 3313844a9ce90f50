"""The image task through the engine: recipes, layouts, fine-tuning and prediction."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from image_files import QUIET, noise, task_on, write_classes
from PIL import Image

import regrow
from regrow.base.errors import InputError
from regrow.data import content
from regrow.runs.checkpoint import read_checkpoint
from regrow.tasks.image.model import stored_start, trained_model
from regrow.tasks.image.resnet import resnet_blocks
from regrow.tasks.recipes import stored_config

SMALL = {"data.size": 8, "batch.size": 8, "batch.micro": 2, "train.steps": 3, "eval.every": None, **QUIET}


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    write_classes(folder / "train", {"ant": 6, "bee": 5, "cat": 5})
    write_classes(folder / "val", {"ant": 2, "bee": 2, "cat": 1})
    return folder


@pytest.fixture(scope="module")
def run(pets, tmp_path_factory):
    """A sparse ResNet that has learnt the classes, and whose training data is gone."""
    home = tmp_path_factory.mktemp("run")
    settings = {"model.name": "resnet8", "data.path": shutil.copytree(pets, home / "data"), "data.crop": "none"}
    settings |= {"batch.size": 16, "batch.micro": 16, "train.steps": 30, "sparsity.every": 10, "out": home / "run"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGROW_CACHE", str(home / "cache"))
        result = regrow.train("cifar10-resnet20-rigl", SMALL | settings | {"model.norm_momentum": 0.5})
    shutil.rmtree(home / "data")
    return home / "run", result


@pytest.mark.slow
def test_batch_norm_augmentation_mixing_and_skipping_give_the_same_bits_on_every_layout(pets, tmp_path):
    data = shutil.copytree(pets, tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "ant/cut.png").write_bytes((data / split / "ant/0.png").read_bytes()[:60])
    settings = SMALL | {"data.path": data, "data.mixup": 0.5, "data.cutmix": 1, "data.skip_damaged": True}
    results = []
    for number, layout in enumerate([{}, {"replicas": 2}, {"stages": 2, "workers": 1}, {"replicas": 2, "stages": 2}]):
        result = regrow.train("cifar10-resnet8", settings | {"layout": layout, "out": tmp_path / str(number)})
        results.append((result["weights_sha256"], result["val"]))
    assert results == results[:1] * 4
    assert results[0][1]["count"] == 5


def test_a_run_resumes_to_the_same_bits_after_its_data_has_moved(pets, tmp_path):
    settings = SMALL | {"data.path": pets, "data.crop": "resized", "data.mixup": 0.5}
    straight = regrow.train("cifar10-resnet8", settings | {"out": tmp_path / "straight"})
    regrow.train("cifar10-resnet8", settings | {"out": tmp_path / "run"}, stop_at=1)
    moved = {"out": tmp_path / "run", "data.path": shutil.copytree(pets, tmp_path / "moved")}
    assert regrow.train("cifar10-resnet8", settings | moved)["weights_sha256"] == straight["weights_sha256"]


def test_a_resume_reads_only_an_overwritten_image_again_and_refuses_it(pets, tmp_path, monkeypatch):
    data = shutil.copytree(pets / "train", tmp_path / "data")
    Image.fromarray(noise(8, 8, 3)).save(file := data / "ant/0.bmp")
    recipe = {"task": "image", "model.hidden": 4, "data.path": data, "out": tmp_path / "run", **SMALL}
    regrow.train(recipe, stop_at=1)
    read, reader = [], content._read
    monkeypatch.setattr(content, "_read", lambda path: read.append(path) or reader(path))
    assert (regrow.train(recipe, stop_at=2)["step"], read) == (2, [])
    Image.fromarray(noise(8, 8, 3, seed=1)).save(file)
    with pytest.raises(InputError, match=r"other \w+ data"):
        regrow.train(recipe)
    assert read == [str(file)]


def test_numbered_classes_keep_a_runs_head_only_on_the_data_that_trained_it(tmp_path):
    first, other = (write_classes(tmp_path / str(count), dict.fromkeys("01", count)) for count in (4, 5))
    regrow.train({"task": "image", "model.hidden": 4, "data.path": first, "out": tmp_path / "run", **SMALL})
    model = {"pretrained": str(tmp_path / "run")}
    assert [task_on(data, model=model, seed=7).untrained for data in (first, other)] == [(), ("head",)]


@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        ("cifar10-resnet8", {"precision.mode": "bf16", "data.cutmix": 1}),
        ("cifar10-resnet8", {"precision.mode": "bf16-mixed", "model.norm": "group", "data.on_device": True}),
        ("cifar10-resnet20", {}),
        pytest.param("imagenet-resnet50", {}, marks=pytest.mark.slow),
        pytest.param("imagenet-resnet50-lars", {"eval.every": 2}, marks=pytest.mark.slow),
        pytest.param("imagenet-resnet50-rigl", {"sparsity.every": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_recipe_takes_steps_on_generated_images(tmp_path, recipe, more):
    settings = {"data.generated": 8, "data.size": 40 if "imagenet" in recipe else 8, "batch.size": 4, "batch.micro": 4}
    result = regrow.train(recipe, SMALL | settings | more | {"checkpoint.enabled": False, "out": tmp_path})
    assert result["step"] == 3
    assert math.isfinite(result["train"]["loss"])


@pytest.mark.parametrize(("norm", "warns"), [("batch", True), ("group", False)])
def test_batch_norm_on_micro_batches_of_one_gets_a_warning(pets, tmp_path, capsys, norm, warns):
    settings = {"data.path": pets, "model.norm": norm, "batch.micro": 1, "train.steps": 1, "out": tmp_path}
    regrow.train("cifar10-resnet8", SMALL | settings)
    assert ("one sample at a time" in capsys.readouterr().err) == warns


def test_the_first_convolution_and_the_head_stay_dense(run):
    sparse = read_checkpoint(run[0]).sparse
    assert "layer3.0.conv2" in sparse
    assert not {"conv1", "fc"} & sparse.keys()


def test_predict_labels_files_and_folders_from_the_checkpoint_alone(run, pets, tmp_path):
    Image.open(pets / "val/bee/0.png").resize((90, 60)).save(tmp_path / "large.jpg")
    answer = regrow.predict(run[0], [tmp_path / "large.jpg", pets / "val"], top_k=2)
    first, *rest = answer["results"]
    assert (first["input"], first["label"], len(first["top"])) == (str(tmp_path / "large.jpg"), "bee", 2)
    assert [each["label"] for each in rest] == ["ant", "ant", "bee", "bee", "cat"]
    loss = -sum(math.log(each["top"][0]["probability"]) for each in rest) / 5
    assert loss == pytest.approx(run[1]["val"]["loss"], abs=1e-5)
    assert answer["images_per_second"] > 0


def test_predict_takes_pil_images_as_it_does_their_files_and_leaves_them_as_they_are(run, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(noise(8, 12, 4)).save(file := tmp_path / "turned.png", exif=exif)
    with Image.open(file) as image:
        by_path, opened, made = regrow.predict(run[0], [file, image, image.copy()])["results"]
        assert (image.size, image.mode) == ((12, 8), "RGBA")
    assert by_path == opened
    assert made == by_path | {"input": "#2"}


@pytest.mark.parametrize(
    ("name", "message"), [("absent.png", "does not exist"), ("", "no image files"), ("a.txt", r"image .*a\.txt")]
)
def test_predict_names_what_it_cannot_label(run, tmp_path, name, message):
    (tmp_path / "a.txt").write_text("words")
    with pytest.raises(InputError, match=message):
        regrow.predict(run[0], [tmp_path / name])


def test_a_run_serves_as_a_pretrained_model_with_its_architecture_and_pattern(run, pets, tmp_path):
    recipe = {"task": "image", "model.pretrained": str(run[0]), "data.path": pets, "batch.size": 16, **QUIET}
    assert regrow.evaluate(recipe)["results"][0]["val"] == run[1]["val"]
    other = write_classes(tmp_path / "other", {"dog": 3, "elk": 3})
    state, before = task_on(other, model={"pretrained": str(run[0])}).model.state_dict(), read_checkpoint(run[0]).model
    assert {name for name in before if not state[name].equal(before[name])} == {"fc.weight", "fc.bias"}
    regrow.train(recipe, {"data.path": other, "out": tmp_path / "tuned"})
    assert regrow.predict(tmp_path / "tuned", [other])["results"][0]["label"] in ("dog", "elk")


def test_a_trained_classifier_traces_for_any_batch(pets, tmp_path):
    regrow.train("cifar10-resnet8", SMALL | {"data.path": pets, "train.steps": 1, "out": tmp_path})
    checkpoint = read_checkpoint(tmp_path)
    config = stored_config(checkpoint.config, trust_code=False)
    model, (_, preprocessing) = trained_model(checkpoint, config), stored_start(checkpoint, config)
    pixels = torch.randint(256, (5, *preprocessing.shape), dtype=torch.uint8)
    traced = torch.export.export(model, (pixels[:2],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.testing.assert_close(traced.module()(pixels), model(pixels))


@pytest.mark.parametrize(("names", "is_new"), [(("dog", "elk", "fox"), True), (("ant", "bee", "cat"), False)])
def test_a_class_map_of_as_many_other_classes_gets_a_new_head_and_its_own_names(run, tmp_path, names, is_new):
    (tmp_path / "map.json").write_text(json.dumps({name: index for index, name in enumerate(names)}))
    folder = write_classes(tmp_path / "data", dict.fromkeys(names, 3))
    task = task_on(folder, data={"class_map": tmp_path / "map.json"}, model={"pretrained": str(run[0])})
    assert task.untrained == (("fc",) if is_new else ())
    assert task.decode(torch.tensor([[0.0, 1, 0]]), torch.tensor([2])) == {"prediction": names[1], "target": names[2]}


@pytest.mark.parametrize("mode", ["bf16", "bf16-mixed"])
def test_predict_computes_in_the_runs_precision_and_so_gives_what_was_scored(pets, tmp_path, mode):
    settings = {"task": "image", "model.hidden": [16], "data.path": pets, "precision.mode": mode, "eval.micro": 1}
    val = regrow.train(settings | SMALL | {"out": tmp_path})["val"]
    chances = [
        next(each["probability"] for each in result["top"] if each["label"] == Path(result["input"]).parent.name)
        for result in regrow.predict(tmp_path, pets / "val")["results"]
    ]
    assert -sum(map(math.log, chances)) / len(chances) == pytest.approx(val["loss"], rel=2e-6)
    assert {parameter.dtype for parameter in regrow.load(tmp_path).parameters()} == {torch.float32}


def test_blocks_that_differ_from_the_classifier_are_refused(pets, tmp_path, monkeypatch):
    def with_one_more(model):
        return resnet_blocks(model) | {"more": torch.nn.Tanh()}

    monkeypatch.setattr("regrow.tasks.image.model.resnet_blocks", with_one_more)
    with pytest.raises(InputError, match="gives another output"):
        regrow.train("cifar10-resnet8", SMALL | {"data.path": pets, "out": tmp_path})
