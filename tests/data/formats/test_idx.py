import gzip
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from idx_files import idx_bytes, write_split
from image_files import task_on

from regrow.base.errors import InputError
from regrow.data.formats.idx import read_idx
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.sources import load_images

PIXELS = np.arange(24).reshape(2, 3, 4)
WHOLE = idx_bytes(PIXELS)


def load(path, **keys):
    return load_images(ImageDataSection(path=path, **keys))


@pytest.mark.parametrize(
    "content",
    [
        WHOLE,
        gzip.compress(WHOLE),
        gzip.compress(WHOLE[:20]) + gzip.compress(WHOLE[20:]),
        gzip.compress(WHOLE) + bytes(9),
    ],
    ids=["plain", "gzip", "two members", "padded"],
)
def test_the_content_and_not_the_name_says_whether_a_file_is_gzipped(tmp_path, content):
    (tmp_path / "images").write_bytes(content)
    assert read_idx(tmp_path / "images", 3).tolist() == PIXELS.tolist()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [(2**32 - 1,) * 3, (2**20, 28, 28), (1, 28, 28)])
def test_a_header_that_disagrees_with_the_size_is_refused_in_little_memory(tmp_path, pack, shape):
    (tmp_path / "images").write_bytes(pack(idx_bytes(np.zeros(20_000_000, np.uint8), shape)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"images is damaged: its header promises .* holds 20,000,000"):
            read_idx(tmp_path / "images", 3)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<!DOCTYPE html><html>Not found", "not an IDX file of 8-bit images: it starts with b'<!DOCTYP'"),
        (idx_bytes(np.arange(30)), "not an IDX file of 8-bit images"),
        (idx_bytes(np.zeros((0, 3, 4))), "is empty"),
        (gzip.compress(WHOLE)[:-12], "damaged gzip"),
        (gzip.compress(WHOLE, 0).replace(b"\x05\x06\x07", b"\x05\x00\x07"), "damaged gzip"),
    ],
    ids=["nothing", "web page", "labels", "no images", "cut short", "flipped byte"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "images").write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        read_idx(tmp_path / "images", 3)
    assert str(tmp_path / "images") in str(caught.value)


@pytest.mark.parametrize(
    ("below", "train", "val", "naming"),
    [
        ("", "train", "t10k", {}),
        ("", "train", "t10k", {"suffix": ".gz"}),
        ("", "train", "t10k", {"joint": "."}),
        ("FashionMNIST/raw", "train", "t10k", {}),
        ("gzip", "emnist-letters-train", "emnist-letters-test", {"suffix": ".gz"}),
    ],
)
def test_files_are_found_under_their_usual_names(tmp_path, below, train, val, naming):
    written = write_split(tmp_path / below, train, 7, **naming), write_split(tmp_path / below, val, 5, **naming)
    (tmp_path / below / "._train-images-idx3-ubyte").write_bytes(b"a resource fork")
    for images, (pixels, labels) in zip(load(tmp_path), written, strict=True):
        assert (images.pixels[:, 0].tolist(), images.labels.tolist()) == (pixels.tolist(), labels.tolist())


@pytest.mark.parametrize("spell", [str.upper, str.capitalize, str.title])
def test_names_may_have_any_letter_case(tmp_path, spell):
    write_split(tmp_path, "train", 7, suffix=".gz")
    write_split(tmp_path, "test", 5)
    for file in list(tmp_path.iterdir()):
        file.rename(file.with_name(spell(file.name)))
    assert [len(each.labels) for each in load(tmp_path)] == [7, 5]


def test_a_copy_in_a_hidden_folder_is_no_second_set(tmp_path):
    write_split(tmp_path / "mnist", "train", 7)
    write_split(tmp_path / ".ipynb_checkpoints", "train", 3)
    assert len(load(tmp_path).train.labels) == 7


def test_a_test_file_under_another_name_is_not_missed_in_silence(tmp_path, caplog):
    write_split(tmp_path, "train", 7)
    write_split(tmp_path, "t10k", 5, suffix=" (1).gz")
    assert load(tmp_path, holdout=0).val is None
    assert not caplog.text
    assert load(tmp_path).val is None
    assert "No test file goes with" in caplog.text


def test_a_file_of_another_kind_is_not_taken_for_idx(tmp_path):
    (tmp_path / "birds.rar").write_bytes(b"Rar!")
    with pytest.raises(InputError, match=r"birds\.rar is not a data set; .* tar or zip"):
        load(tmp_path / "birds.rar")


def test_a_file_beside_its_own_archive_is_one_set_but_two_sets_need_a_choice(tmp_path):
    write_split(tmp_path, "train", 7)
    write_split(tmp_path, "train", 7, suffix=".gz")
    train, val = load(tmp_path)
    assert (len(train.labels), val) == (7, None)
    write_split(tmp_path, "more-train", 4)
    write_split(tmp_path, "more-test", 3)
    with pytest.raises(InputError, match="several sets"):
        load(tmp_path)
    assert [len(each.labels) for each in load(tmp_path / "more-train-images-idx3-ubyte")] == [4, 3]


def test_several_paths_are_joined_and_validation_may_lie_apart(tmp_path):
    write_split(tmp_path / "a", "train", 4)
    write_split(tmp_path / "a", "t10k", 9)
    write_split(tmp_path / "b", "train", 3)
    write_split(tmp_path / "c", "t10k", 2)
    train, val = load([tmp_path / "a", tmp_path / "b"], val_path=tmp_path / "c")
    assert (train.labels.tolist(), val.labels.tolist()) == ([0, 1, 2, 0, 0, 1, 2], [0, 1])


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"data\.path: .*absent does not exist"):
        task_on(tmp_path / "absent")
    with pytest.raises(InputError, match="has no labelled images"):
        load(tmp_path)
    write_split(tmp_path, "train", 7)
    write_split(tmp_path, "t10k", 5, size=(6, 4))
    with pytest.raises(InputError, match="images of 6 x 4, and the others are 4 x 6"):
        load(tmp_path)
    write_split(tmp_path, "t10k", 5, classes=5)
    with pytest.raises(InputError, match=r"classes that the training data lacks: 3, 4;"):
        load(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").replace(tmp_path / "train-labels-idx1-ubyte")
    with pytest.raises(InputError, match="7 images but train-labels-idx1-ubyte has 5 labels"):
        load(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match="put train-labels-idx1-ubyte beside it"):
        load(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_any_damage_gives_a_refusal_or_exactly_what_the_file_says(tmp_path, pack):
    draws, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        array = draws.integers(0, 256, draws.integers(1, 5, 3))
        content = bytearray(pack(idx_bytes(array)))
        at = draws.integers(len(content))
        content[at : at + draws.integers(3)] = draws.bytes(draws.integers(3))
        (tmp_path / "images").write_bytes(content)
        try:
            read = read_idx(tmp_path / "images", 3).numpy()
        except InputError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert idx_bytes(read) == (content if pack is bytes else idx_bytes(array))
    assert outcomes == {"refused", "read"}


@pytest.mark.skipif("REGROW_TEST_DATA" not in os.environ, reason="needs real data in REGROW_TEST_DATA")
def test_the_real_mnist_test_set_reads_as_published():
    _, val = load(Path(os.environ["REGROW_TEST_DATA"], "mnist"))
    assert val.pixels.shape == (10000, 1, 28, 28)
    assert val.labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
