import gzip
import pickle
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from image_files import noise, python2_pickle, write_cifar
from mutations import mutated

from regrow.base.errors import InputError
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.sources import load_images


def load(path):
    return load_images(ImageDataSection(path=path))


def by_columns(fields, protocol):
    return pickle.dumps({k: np.asfortranarray(v) if k == "data" else v for k, v in fields.items()}, protocol)


DUMPS = {
    "binary": None,
    "python 2": python2_pickle,
    **{f"protocol {number}": partial(pickle.dumps, protocol=number) for number in (2, 4, 5)},
    **{f"by columns {number}": partial(by_columns, protocol=number) for number in (2, 4, 5)},
}


@pytest.mark.filterwarnings("ignore")
def test_the_python_2_files_of_these_tests_are_real_pickles():
    fields = pickle.loads(python2_pickle({"data": noise(2, 3), "labels": [4, 5]}), encoding="bytes")
    assert (fields[b"data"].tolist(), fields[b"labels"]) == (noise(2, 3).tolist(), [4, 5])


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("form", DUMPS)
def test_every_format_gives_the_pixels_labels_and_names(tmp_path, classes, form):
    written = write_cifar(tmp_path / "cifar-batches", classes, DUMPS[form])
    for images, (pixels, labels) in zip(load(tmp_path), written, strict=True):
        np.testing.assert_array_equal(images.pixels, pixels)
        assert [images.classes[label] for label in images.labels] == [f"class{label}" for label in labels]
        assert len(images.classes) == classes


@pytest.mark.parametrize("dump", [None, python2_pickle])
@pytest.mark.parametrize(("spell", "pack"), [(str.upper, bytes), (lambda name: f"{name}.gz", gzip.compress)])
def test_files_may_have_any_letter_case_and_be_gzipped(tmp_path, dump, spell, pack):
    write_cifar(folder := tmp_path / "cifar", 10, dump)
    clean = [(images.classes, images.fingerprint()) for images in load(folder)]
    for file in list(folder.iterdir()):
        file.write_bytes(pack(file.read_bytes()))
        file.rename(file.with_name(spell(file.name)))
    assert [(images.classes, images.fingerprint()) for images in load(folder)] == clean


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_names_are_one_to_a_line_however_they_were_saved(tmp_path, encoding):
    write_cifar(folder := tmp_path / "cifar", 10)
    names = tuple(f"café {number}" for number in range(10))
    (folder / "batches.meta.txt").write_bytes(" \r\n\r\n".join(names).encode(encoding))
    assert load(folder).train.classes == names


def test_a_download_that_left_zeros_is_refused(tmp_path):
    write_cifar(tmp_path / "cifar", 10)
    file = tmp_path / "cifar/data_batch_3.bin"
    file.write_bytes(file.read_bytes()[:5000].ljust(file.stat().st_size, b"\0"))
    with pytest.raises(InputError, match=r"data_batch_3\.bin .* ends in zeros"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore:invalid .*escape:DeprecationWarning")
def test_any_damage_to_a_pickles_opcodes_gives_a_refusal_or_the_same_pixels(tmp_path):
    _, (pixels, _) = write_cifar(tmp_path / "cifar", 100, python2_pickle)
    file, draw, refused = tmp_path / "cifar/test", random.Random(0), 0
    head, body, tail = file.read_bytes().partition(pixels.tobytes())
    for _ in range(200):
        file.write_bytes(mutated(head, draw) + body + tail)
        try:
            np.testing.assert_array_equal(load(file).train.pixels, pixels)
        except InputError:
            refused += 1
    assert 0 < refused < 200


def test_no_pickle_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"labels": [0], "data": Touch()}))
    with pytest.raises(InputError, match="data_batch_1 is not a whole CIFAR-10 file"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dump", [None, python2_pickle])
@pytest.mark.parametrize("kept", [0, 5000])
def test_a_file_cut_short_is_named(tmp_path, dump, kept):
    write_cifar(tmp_path / "cifar", 10, dump)
    file = next(tmp_path.glob("cifar/data_batch_3*"))
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{file.name} is not a whole CIFAR-10 file"):
        load(tmp_path)


def test_a_missing_file_gets_a_warning_and_two_data_sets_need_a_choice(tmp_path, caplog):
    write_cifar(tmp_path / "ten", 10)
    (tmp_path / "ten/data_batch_2.bin").unlink()
    assert len(load(tmp_path).train.labels) == 16
    assert "only 4 of CIFAR-10's five" in caplog.text
    write_cifar(tmp_path / "hundred", 100)
    with pytest.raises(InputError, match=r"several sets of images \(hundred, ten\)"):
        load(tmp_path)


@pytest.mark.parametrize("data", [noise(2, 3072).view(np.int8), noise(2, 32, 32, 3), noise(3072, 2)])
def test_an_array_of_another_type_or_shape_is_refused(tmp_path, data):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"labels": [0, 1], "data": data}))
    with pytest.raises(InputError, match="no list of labels with 8-bit images"):
        load(tmp_path)
