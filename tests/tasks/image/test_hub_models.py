import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from image_files import QUIET, noise, task_on, write_classes
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import regrow
from regrow.base.errors import InputError
from regrow.tasks.image.hub_models import hub_blocks, preprocessing_of
from regrow.tasks.image.inputs import Normalize

SQUARE = {"height": 32, "width": 32}
SMALL = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
FAMILIES = {
    "resnet": SMALL,
    "vit": {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 5, "image_size": 32, "patch_size": 8},
    "mobilenet_v2": {"depth_multiplier": 0.1, "initializer_range": 0.3},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "initializer_range": 0.5},
    "convnext": {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
}


def processor(family, **settings):
    kind = getattr(transformers, f"{family}ImageProcessorPil", None) or getattr(transformers, f"{family}ImageProcessor")
    return kind(**settings)


def save(folder, family="resnet", classes=("cat", "ant", "bee")):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, id2label=dict(enumerate(classes)), **FAMILIES[family])
    model = transformers.AutoModelForImageClassification.from_config(config)
    model.save_pretrained(folder)
    processor("ViT", size=SQUARE).save_pretrained(folder)
    return model.eval()


@pytest.fixture
def pets(tmp_path):
    return write_classes(tmp_path / "pets", {"ant": 3, "bee": 3, "cat": 3}, size=(40, 50))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": 224, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}),
        ("ConvNext", {"size": 384}),
        ("ViT", {}),
        ("MobileNetV2", {}),
        ("EfficientNet", {"size": {"height": 240, "width": 240}, "resample": 0, "image_std": [0.47, 0.48, 0.49]}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
        ("DeiT", {}),
        ("MobileViT", {"size": 288}),
    ],
)
def test_preprocessing_is_that_of_the_models_own_processor(family, settings):
    theirs, image = processor(family, **settings), Image.fromarray(noise(375, 500, 3))
    ours = preprocessing_of(theirs)
    expected = theirs(image, return_tensors="pt")["pixel_values"]
    found = Normalize(ours)(torch.from_numpy(ours.pixels(image).copy())[None])
    levels = (found - expected).abs() * torch.tensor(ours.std).view(3, 1, 1)
    assert levels.max() < 2.01
    assert levels.mean() < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_and_its_blocks_give_transformers_logits_with_classes_matched_by_name(tmp_path, pets, family):
    reference = save(tmp_path / "model", family)
    task = task_on(None, data={"val_path": pets}, model={"pretrained": str(tmp_path / "model")})
    pixels, labels = task.val.fetch(torch.tensor([0, 8]), 0)
    assert labels.tolist() == [1, 0]
    assert task.model.state_dict().keys() == reference.state_dict().keys()
    assert (task.blocks is None) == (family == "convnext")
    with torch.no_grad():
        expected = reference(pixels / 127.5 - 1).logits
        for module in (task.model, nn.Sequential(*(task.blocks or {"all": task.model}).values())):
            torch.testing.assert_close(module.eval()(pixels), expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("classes", "class_map", "kept"),
    [
        (["cat", "ant", "bee"], None, True),
        (["LABEL_0", "LABEL_1", "LABEL_2"], None, False),
        (["x", "y", "z"], None, False),
        (["ant", "bee", "cat", "dog"], None, False),
        (["x", "y", "z"], {"ant": 2, "bee": 1, "cat": 0}, False),
        (["LABEL_0", "LABEL_1", "LABEL_2"], {"ant": 2, "bee": 1, "cat": 0}, True),
        (["cat", "ant", "bee"], {"ant": 0, "bee": 1, "cat": 2}, False),
        (["v", "w", "x", "y", "z"], {"ant": 0, "bee": 1, "cat": 3}, True),
        (["v", "w", "x", "y", "z"], {"ant": 0, "bee": 1, "cat": 2}, False),
    ],
)
def test_the_head_is_kept_only_where_the_classes_are_known_to_be_the_same(tmp_path, pets, classes, class_map, kept):
    before = save(tmp_path / "model", classes=classes).state_dict()
    (tmp_path / "map.json").write_text(json.dumps(class_map))
    data = {"class_map": class_map and tmp_path / "map.json"}
    model = task_on(pets, data=data, model={"pretrained": str(tmp_path / "model")}).model
    own = class_map or {"ant": 0, "bee": 1, "cat": 2}
    changed = [name for name, tensor in model.state_dict().items() if not tensor.equal(before[name])]
    assert changed == ([] if kept else ["classifier.1.weight", "classifier.1.bias"])
    assert list(model.config.id2label.values()) == (classes if kept else sorted(own, key=own.get))


@pytest.mark.parametrize("classes", ["xyz", "012"])
def test_as_many_numbered_folders_are_not_taken_for_the_models_classes(tmp_path, classes):
    save(tmp_path / "model", classes=classes)
    task = task_on(
        write_classes(tmp_path / "data", dict.fromkeys("012", 2)), model={"pretrained": str(tmp_path / "model")}
    )
    assert task.untrained == ("classifier.1",)


def test_named_folders_are_not_scored_in_name_order_against_nameless_classes(tmp_path, pets):
    save(tmp_path / "model", classes=["LABEL_0", "LABEL_1", "LABEL_2"])
    with pytest.raises(InputError, match=r"give data\.class_map"):
        task_on(None, data={"val_path": pets}, model={"pretrained": str(tmp_path / "model")})


@pytest.mark.parametrize(("first", "kept"), [("tench, Tinca tinca", True), ("aardvark", False)])
def test_imagenets_synsets_keep_a_head_of_1000_classes_only_if_it_is_imagenets(tmp_path, first, kept):
    words = [first, "goldfish, Carassius auratus", *(f"thing {index}" for index in range(997)), "toilet tissue"]
    synsets = ["n01440764", "n01443537", *(f"n02{index:06d}" for index in range(997)), "n15075141"]
    save(tmp_path / "model", classes=words)
    folders = write_classes(tmp_path / "data", dict.fromkeys(synsets, 1), size=(1, 1))
    task = task_on(folders, data={"holdout": 0}, model={"pretrained": str(tmp_path / "model")})
    assert task.untrained == (() if kept else ("classifier.1",))


def test_a_vit_has_its_blocks_where_transformers_5_0_keeps_the_layers(tmp_path):
    model = save(tmp_path, "vit")
    if not hasattr(model.vit, "encoder"):
        model.vit.encoder = nn.ModuleDict({"layer": model.vit.layers})
        del model.vit.layers
    model.normalize = nn.Identity()
    blocks = hub_blocks(model)
    assert [*blocks["stage1"], *blocks["stage2"]] == list(model.vit.encoder.layer)


def test_folders_that_are_numbers_index_a_models_named_classes(tmp_path):
    save(tmp_path / "model", classes="abcdefghijkl")
    folders = write_classes(tmp_path / "data", {"10": 1, "2": 1})
    task = task_on(None, data={"val_path": folders}, model={"pretrained": str(tmp_path / "model")})
    assert task.val.fetch(torch.arange(2), 0)[1].tolist() == [10, 2]


def test_another_size_serves_a_convolutional_model_and_is_refused_for_vit(tmp_path, pets):
    for family in ("resnet", "vit"):
        save(tmp_path / family, family)
    task = task_on(pets, data={"size": 48}, model={"pretrained": str(tmp_path / "resnet")})
    assert task.train.fetch(torch.arange(2), 0)[0].shape == (2, 3, 48, 48)
    with pytest.raises(InputError, match=r"cannot take this data\.size"):
        task_on(pets, data={"size": 48}, model={"pretrained": str(tmp_path / "vit")})


def test_scoring_on_unknown_classes_or_without_a_processor_is_refused(tmp_path, pets):
    save(tmp_path / "model", classes=["x", "y"])
    with pytest.raises(InputError, match=r"give data\.class_map"):
        task_on(None, data={"val_path": pets}, model={"pretrained": str(tmp_path / "model")})
    (tmp_path / "model/preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json"):
        task_on(pets, model={"pretrained": str(tmp_path / "model")})


def test_a_model_whose_file_lacks_a_layer_of_its_body_is_refused(tmp_path, pets):
    save(tmp_path / "model")
    weights = load_file(file := tmp_path / "model/model.safetensors")
    del weights["resnet.embedder.embedder.convolution.weight"]
    save_file({name: tensor.clone() for name, tensor in weights.items()}, file)
    with pytest.raises(InputError, match=r"embedder\.convolution"):
        task_on(pets, model={"pretrained": str(tmp_path / "model")})


def test_a_fine_tuned_run_needs_its_pretrained_model_no_more(tmp_path, pets):
    save(tmp_path / "model", classes=["x", "y"])
    settings = {"model.pretrained": str(tmp_path / "model"), "data.path": pets, "train.epochs": 2, "data.mixup": 1}
    settings |= {"sparsity.density": 0.5, "out": tmp_path / "run", **QUIET}
    regrow.train("finetune-images", settings, stop_at=1)
    shutil.rmtree(tmp_path / "model")
    trained = regrow.train("finetune-images", settings)
    again = {"model.pretrained": str(tmp_path / "run"), "data.path": pets, **QUIET}
    assert regrow.evaluate("finetune-images", again)["results"][0]["val"] == trained["val"]
    [result] = regrow.predict(tmp_path / "run", [pets / "ant/0.png"])["results"]
    assert sorted(each["label"] for each in result["top"]) == ["ant", "bee", "cat"]
    assert np.isclose(sum(each["probability"] for each in result["top"]), 1)
