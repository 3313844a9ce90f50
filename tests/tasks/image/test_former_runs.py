"""Checkpoints as version 0.1 stored them: without `split.json`, and with images known by their names and sizes."""

import json
from dataclasses import replace

import pytest
import torch
from image_files import QUIET, noise, task_on, write_classes
from PIL import Image

import regrow
from regrow.runs.checkpoint import read_checkpoint, write_checkpoint

# What version 0.1.0 recorded for the images below, with seed 5.
RECORDED = {
    "train": "4ed9db7d70cfc9fea3f5b15e9738ebb162fb88a71c869edbfeacf509f5f121c2",
    "val": "7e00202a635723d488ddf7d2f6eda398832b13b99c9ef71f0ed94d724e6573ea",
}


@pytest.fixture
def images(tmp_path):
    for number in range(40):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(4, 4, 3, seed=number)).save(folder / f"{number}.bmp")
    return tmp_path / "images"


def recorded(task):
    return {"train": task.train.former_fingerprint(), "val": task.val.former_fingerprint()}


def former(files):
    return {name: content for name, content in files.items() if name != "split.json"}


def test_its_split_stays_through_a_resume_and_in_the_checkpoints_that_follow(images):
    resumed = task_on(images, former(task_on(images).files), seed=5)
    assert recorded(resumed) == RECORDED
    assert recorded(task_on(images, resumed.files, seed=6)) == RECORDED


def test_a_run_from_its_weights_holds_out_the_same_images_under_any_seed(images, tmp_path):
    recipe = {"task": "image", "model.hidden": 4, "data.path": images, "train.steps": 1, "seed": 5, **QUIET}
    regrow.train(recipe, {"out": tmp_path / "run"})
    checkpoint = read_checkpoint(tmp_path / "run")
    write_checkpoint(tmp_path / "old", replace(checkpoint, files=former(checkpoint.files)))
    assert recorded(task_on(images, model={"pretrained": str(tmp_path / "old")}, seed=6)) == RECORDED


def test_classes_that_it_matched_by_their_order_keep_their_labels(tmp_path):
    files = former(task_on(write_classes(tmp_path / "numbers", {"0": 2, "1": 2})).files)
    task = task_on(write_classes(tmp_path / "names", {"ant": 2, "bee": 2}), files)
    assert json.loads(task.files["classifier.json"])["classes"] == ["0", "1"]
    assert task.train.fetch(torch.arange(2), 0)[1].tolist() == [0, 1]
