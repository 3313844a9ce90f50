import json
import os
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from image_files import noise, task_on, write_classes
from PIL import Image

from regrow.base.errors import InputError
from regrow.data.formats import class_folders as folders
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.sources import load_images


def load(path, **keys):
    return load_images(ImageDataSection(path=path, **keys))


def labels_of(data):
    return data.fetch(torch.arange(len(data)), 0)[1].tolist()


def classes_of(task):
    return json.loads(task.files["classifier.json"])["classes"]


@pytest.fixture
def pets(tmp_path):
    write_classes(tmp_path / "pets/train", {"ant": 2, "bee": 1, "cat": 2})
    write_classes(tmp_path / "pets/val", {"ant": 1, "cat": 1})
    return tmp_path / "pets"


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("Train", "TEST"),
        ("x/training", "x/validation"),
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_clutter_is_ignored_and_validation_has_the_indices_of_training(tmp_path, train, val):
    write_classes(tmp_path / train, {"ant": 2, "bee": 1, "cat": 1, "cat/kittens": 1, ".ipynb_checkpoints": 1})
    write_classes(tmp_path / val, {"cat": 2, "cat/.ipynb_checkpoints": 1, "__MACOSX": 1, "empty": 0})
    write_classes(tmp_path, {"__MACOSX/train": 1})
    for name in (".DS_Store", "ant/.DS_Store", "ant/._0.png", "ant/Thumbs.db", "notes.txt"):
        (tmp_path / train / name).write_bytes(b"clutter")
    (tmp_path / train / "ant/0.png").rename(tmp_path / train / "ant/a é.JPEG")
    (tmp_path / train / "bee/again").symlink_to(tmp_path / train)
    task = task_on(tmp_path)
    assert classes_of(task) == ["ant", "bee", "cat"]
    assert (labels_of(task.train), labels_of(task.val)) == ([0, 0, 1, 2, 2], [2, 2])


def test_a_class_found_only_in_validation_is_an_error(pets):
    write_classes(pets / "val", {"dog": 1})
    with pytest.raises(InputError, match="classes that the training data lacks: dog"):
        load(pets)


def test_val_comes_before_test_and_a_test_folder_without_classes_is_passed_over(pets, caplog):
    write_classes(pets / "test", {"ant": 3})
    assert len(load(pets).val.labels) == 2
    shutil.rmtree(pets / "val")
    assert len(load(pets).val.labels) == 3
    shutil.rmtree(pets / "test")
    write_classes(pets, {"test": 3})
    assert load(pets).val.origin == str(pets / "train")
    assert "test has no class folders" in caplog.text


def test_a_folder_beside_the_splits_is_not_dropped_in_silence(pets, caplog):
    write_classes(pets, {"test/ant": 1, "notes": 0})
    load(pets)
    assert not caplog.text
    write_classes(pets, {"extra/ant": 1})
    assert len(load(pets).train.labels) == 5
    assert "neither training nor validation data: extra." in caplog.text


def test_a_class_may_be_called_train_or_be_spelled_as_macos_does(tmp_path):
    write_classes(tmp_path / "a", {"bus": 2, "train": 2, unicodedata.normalize("NFD", "vélo"): 2})
    write_classes(tmp_path / "b", {"vélo": 1})
    task = task_on(tmp_path / "a", data={"val_path": tmp_path / "b"})
    assert (classes_of(task), labels_of(task.val)) == (["bus", "train", "vélo"], [2])


def test_without_validation_folders_a_share_of_each_class_is_held_out(tmp_path):
    write_classes(tmp_path, {"ant": 20, "bee": 3, "cat": 1})
    train, val = load(tmp_path)
    assert (train.labels.bincount().tolist(), val.labels.bincount().tolist()) == ([18, 2, 1], [2, 1])
    assert len({*train.names, *val.names}) == 24
    assert task_on(tmp_path, seed=1).val.fingerprint() == task_on(tmp_path, seed=2).val.fingerprint()
    assert load(tmp_path, holdout=0.5).val.labels.bincount().tolist() == [10, 2]
    assert load(tmp_path, holdout=0).val is None


def test_no_copy_of_a_held_out_image_is_trained_on(tmp_path):
    write_classes(tmp_path, {"ant": 10, "bee": 10})
    for file in list(tmp_path.glob("*/*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    train, val = ([part.path(index).read_bytes() for index in range(len(part.labels))] for part in load(tmp_path))
    assert (len(train), len(val), set(train) & set(val)) == (36, 4, set())


def test_one_image_more_or_less_leaves_the_held_out_images_as_they_were(tmp_path):
    write_classes(tmp_path, {"ant": 95, "bee": 95})
    train, val = load(tmp_path)
    train.path(0).unlink()
    assert load(tmp_path).val.names.tolist() == val.names.tolist()
    write_classes(tmp_path, {"bee": 96})
    assert set(load(tmp_path).val.names) <= {*val.names, b"bee/95.png"}


def test_several_folders_are_joined_by_class_name(pets, tmp_path):
    more = write_classes(tmp_path / "more", {"bee": 1, "asp": 1})
    train = load([pets, more]).train
    assert [train.classes[label] for label in train.labels] == [train.path(index).parent.name for index in range(7)]
    assert (train.classes, train.path(6)) == (("ant", "asp", "bee", "cat"), more / "bee/0.png")


def test_folders_are_known_by_their_content_wherever_they_lie(pets, tmp_path):
    file = pets / "train/ant/0.bmp"
    Image.fromarray(noise(8, 8, 3)).save(file)
    before, times = load(pets).train.fingerprint(), file.stat()
    assert load(shutil.copytree(pets, tmp_path / "moved")).train.fingerprint() == before
    Image.fromarray(noise(8, 8, 3, seed=1)).save(file)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load(pets).train.fingerprint() != before


@pytest.mark.parametrize(
    ("counts", "below", "message"),
    [
        ({"ant": 2}, "", "only the class 'ant'"),
        ({"ant": 2}, "ant", "has no labelled images; give a folder for each class"),
        ({"ant": 2}, "ant/0.png", "is not a data set"),
        ({"train": 2, "val": 2}, "", "has no labelled images"),
        ({"train_images": 2, "test_images": 2, "labels": 0}, "", "has no labelled images"),
    ],
)
def test_what_is_not_a_set_of_classes_is_explained(tmp_path, counts, below, message):
    with pytest.raises(InputError, match=message):
        task_on(write_classes(tmp_path, counts) / below)


@pytest.mark.parametrize("kept", [0, 60])
def test_a_damaged_image_is_named_or_else_skipped_and_counted(pets, caplog, monkeypatch, kept):
    bad = pets / "train/cat/0.png"
    whole = bad.read_bytes()
    bad.write_bytes(whole[:kept])
    with pytest.raises(InputError, match=r"cat/0\.png: .* data\.skip_damaged"):
        labels_of(task_on(pets).train)
    assert labels_of(task_on(pets, data={"skip_damaged": True}).train) == [0, 0, 1, 2]
    assert "Skipped 1 of 5 images" in caplog.text

    read, reader = [], folders.read_image
    monkeypatch.setattr(folders, "read_image", lambda path, **keys: read.append(path) or reader(path, **keys))
    assert (len(load(pets, skip_damaged=True).train.labels), read) == (4, [bad])
    bad.write_bytes(whole)
    assert len(load(pets, skip_damaged=True).train.labels) == 5


def test_an_image_damaged_in_place_is_skipped_like_any_other(pets):
    assert len(load(pets, skip_damaged=True).train.labels) == 5
    file = pets / "train/cat/0.png"
    file.write_bytes(bytes(file.stat().st_size))
    assert len(load(pets, skip_damaged=True).train.labels) == 4


@pytest.mark.parametrize("spoil", [Path.touch, lambda path: path.symlink_to("gone.png")], ids=["empty", "dangling"])
def test_a_file_with_nothing_to_read_is_refused_before_any_is_decoded(pets, spoil):
    spoil(pets / "train/cat/bad.png")
    with pytest.raises(InputError, match=r"cat/bad\.png: .* data\.skip_damaged"):
        load(pets).train.fingerprint()
    assert len(load(pets, skip_damaged=True).train.labels) == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_class_map_gives_the_indices(pets, encoding):
    (pets / "map.json").write_text('{"cat": 0,\r\n "ant": 3, "bee": 3, "dog": 1}', encoding)
    task = task_on(pets, data={"class_map": pets / "map.json"})
    assert (labels_of(task.train), labels_of(task.val)) == ([3, 3, 3, 0, 0], [3, 0])
    assert classes_of(task) == ["cat", "dog", "2", "ant"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"ant": 0, "bee": 1, "cats": 2}', "no index for the class 'cat'; did you mean 'cats'"),
        ('{"ant": 0, "ant": 1}', "'ant' is given twice"),
        ('{"0": ["ant", "an insect"]}', "gives '0' the index"),
        ('{"ant": -1}', "the index -1"),
        ('{"ant": 1e12}', "the index 1000.*from 0 to 1,048,575"),
        ('["ant"]', "names no classes"),
        ("ant,0", "cannot be read as JSON"),
    ],
)
def test_a_bad_class_map_is_explained(pets, text, message):
    (pets / "map.json").write_text(text)
    with pytest.raises(InputError, match=rf"map\.json .*{message}"):
        task_on(pets, data={"class_map": pets / "map.json"})


def test_a_checkpoints_classes_label_other_folders_by_name(pets, tmp_path):
    files = task_on(pets).files
    other = write_classes(tmp_path / "other", {"cat": 1})
    task = task_on(None, files, data={"val_path": other})
    assert (task.train, labels_of(task.val)) == (None, [2])
    with pytest.raises(InputError, match=r"such as 'dog', are not among them; give data\.class_map"):
        task_on(None, files, data={"val_path": write_classes(other, {"dog": 1, "elk": 1})})


def test_copies_of_validation_images_are_not_trained_on_unless_version_0_1_did(tmp_path, caplog):
    write_classes(tmp_path / "train", {"ant": 3, "bee": 3})
    write_classes(tmp_path / "copies", {"ant": 1, "bee": 2}).rename(tmp_path / "val")
    section = ImageDataSection(path=tmp_path)
    assert load_images(section).train.names.tolist() == [b"ant/1.png", b"ant/2.png", b"bee/2.png"]
    assert "3 of the images" in caplog.text
    assert len(load_images(section, former_seed=0).train.labels) == 6
    shutil.copytree(tmp_path / "train", tmp_path / "val", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"every image in .*train is also in .*val"):
        load_images(section)
    assert len(load_images(ImageDataSection(path=tmp_path / "val", val_path=tmp_path / "val")).train.labels) == 6
