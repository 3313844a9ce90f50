"""CIFAR-10 and CIFAR-100, in their binary and Python formats.

The Python files are pickles. No class or function that one names is imported or called.
"""

import io
import logging
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from regrow.base.errors import InputError
from regrow.data.formats.class_folders import subfolders
from regrow.data.formats.labelled import InMemory, numbered
from regrow.data.formats.opening import opened_whole
from regrow.data.formats.text import whole_text
from regrow.data.paths import files_named, has_suffix, plain_name

_IMAGE_BYTES = 3 * 32 * 32

log = logging.getLogger("regrow")


class _Edition(NamedTuple):
    train: tuple[str, ...]
    test: str
    names: str
    classes: int


_EDITIONS = (
    _Edition(tuple(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin", "batches.meta.txt", 10),
    _Edition(tuple(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta", 10),
    _Edition(("train.bin",), "test.bin", "fine_label_names.txt", 100),
    _Edition(("train",), "test", "meta", 100),
)
_EDITION_OF = {name: edition for edition in _EDITIONS for name in (*edition.train, edition.test)}


def find_cifar(folder: Path) -> tuple[list[Path], list[Path]]:
    """The training and the test files in a folder, or just below it, where archives and torchvision put them."""
    for places in ([folder], subfolders(folder)):
        found = []
        for place in places:
            files = files_named(place, _EDITION_OF)
            for edition in _EDITIONS:
                train, test = ([files[n] for n in names if n in files] for names in (edition.train, [edition.test]))
                if train or test:
                    found.append((edition, train, test))
        if len(homes := {(train + test)[0].parent for _, train, test in found}) > 1:
            listed = ", ".join(sorted(home.name for home in homes))
            raise InputError(f"{folder} holds several sets of images ({listed}); give the path of the one you mean")
        for edition, train, test in found:
            if 0 < len(train) < len(edition.train):
                log.warning("%s has only %d of CIFAR-10's five training files.", train[0].parent, len(train))
            return train, test
    return [], []


def is_cifar(file: Path) -> bool:
    return plain_name(file.name) in _EDITION_OF


def read_cifar(file: Path) -> InMemory:
    """One file of images, with the class names from beside it. CIFAR-100 has its fine labels."""
    edition, content = _EDITION_OF[plain_name(file.name)], _content(file)
    try:
        pixels, labels = _binary(content, edition.classes) if has_suffix(file, (".bin",)) else _python(content)
        if not 0 <= min(labels) <= max(labels) < edition.classes:
            raise ValueError(f"its labels are not all from 0 to {edition.classes - 1}")
    except Exception as error:  # a damaged pickle can fail in any way
        raise InputError(
            f"{file} is not a whole CIFAR-{edition.classes} file: {error!s:.200}; fetch it again"
        ) from None
    classes = _class_names(file.parent, edition)
    return InMemory(str(file), torch.tensor(labels), classes, torch.from_numpy(pixels.copy()).view(-1, 3, 32, 32))


def _content(file: Path) -> bytes:
    with opened_whole(file) as content:
        return content.read()


def _binary(content: bytes, classes: int) -> tuple[np.ndarray, list[int]]:
    label_bytes = 1 if classes == 10 else 2
    if not content or len(content) % (record := label_bytes + _IMAGE_BYTES):
        raise ValueError(f"its {len(content):,} bytes are not records of {label_bytes + _IMAGE_BYTES:,}")
    records = np.frombuffer(content, np.uint8).reshape(-1, record)
    if not records[-1].any():  # the format has no header or checksum that would show it
        raise ValueError("it ends in zeros, as an unfinished download does")
    return records[:, label_bytes:], records[:, label_bytes - 1].tolist()


class _Call:
    """Stands in for every class and function that a pickle names, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):  # the one in C would fill gigabytes of memory for one damaged index
    def find_class(self, module: str, name: str) -> type[_Call]:
        return _Call


def _fields(content: bytes, *names: bytes) -> list[Any]:
    """These entries of a pickled dict. CIFAR-100 has `fine_` before some names."""
    fields = {_bytes(key): value for key, value in _Unpickler(io.BytesIO(content), encoding="latin-1").load().items()}
    return [fields.get(b"fine_" + name, fields.get(name)) for name in names]


def _bytes(value: Any) -> bytes:
    """A string of Python 2 arrives as text, and Python 3 pickles bytes as a call of `encode` up to protocol 2."""
    value = value.arguments[0] if isinstance(value, _Call) else value
    return value.encode("latin-1", "replace") if isinstance(value, str) else memoryview(value).tobytes()


def _python(content: bytes) -> tuple[np.ndarray, list[int]]:
    labels, array = _fields(content, b"labels", b"data")
    if hasattr(array, "state"):
        _, shape, dtype, by_columns, data = array.state
    else:  # NumPy's form from protocol 5 on
        data, dtype, shape, order = array.arguments
        by_columns = order == "F"
    fits = shape in ((len(labels), _IMAGE_BYTES), (len(labels), 3, 32, 32)) and dtype.arguments[0] == "u1"
    if not fits or any(type(label) is not int for label in labels):
        raise ValueError("it has no list of labels with 8-bit images to match")
    return np.frombuffer(_bytes(data), np.uint8).reshape(shape, order="F" if by_columns else "C"), labels


def _class_names(folder: Path, edition: _Edition) -> tuple[str, ...]:
    file = files_named(folder, [edition.names]).get(edition.names, folder / edition.names)
    names, count = [], edition.classes
    with suppress(Exception):
        if has_suffix(file, (".txt",)):
            names = [name for line in whole_text(file).splitlines() if (name := line.strip())]
        else:
            names = [_bytes(name).decode() for name in _fields(_content(file), b"label_names")[0]]
    if len(names) == len(set(names)) == count:
        return tuple(names)
    log.warning("%s does not give %d class names, so the classes go by their numbers.", file, count)
    return numbered(count)
