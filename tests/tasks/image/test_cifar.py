import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from image_files import noise, python2_pickle, write_cifar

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
