"""IDX, the format of MNIST and its relatives: finding the files under their usual names, and reading them."""

import gzip
import math
import os
import re
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.data.formats.labelled import InMemory, numbered
from regrow.data.formats.opening import Binary, opened
from regrow.data.paths import files_named, is_clutter, plain_name

_SPLITS = {"train": "train", "val": "t10k|test"}
_IMAGES = re.compile(r"images([-._])idx3", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"
_BEST_GZIP_RATIO = 1032
_CHUNK = 1 << 20


def find_images(folder: Path, split: str) -> Path | None:
    """The images file of `train` or `val` in a folder, or just below it, where torchvision and archives put them."""
    usual = re.compile(rf"([^.].*[-_])?({_SPLITS[split]})[-_]images[-._]idx3[-._]ubyte(\.gz)?", re.IGNORECASE)
    for below in ("", "*/", "*/raw/"):
        likely = sorted(folder.glob(f"{below}*[xX]3?[uU]*"))
        files = [file for file in likely if usual.fullmatch(file.name) and file.is_file()]
        files = [file for file in files if not any(map(is_clutter, file.relative_to(folder).parts))]
        distinct = [file for file in files if not (file.suffix.lower() == ".gz" and file.with_suffix("") in files)]
        if len(distinct) > 1:
            names = ", ".join(str(file.relative_to(folder)) for file in distinct)
            raise InputError(f"{folder} holds several sets of images ({names}); give the path of the one you mean")
        if distinct:
            return distinct[0]
    return None


def is_idx_images(file: Path) -> bool:
    """Only the name decides, since the name of the labels file is derived from it."""
    return bool(_IMAGES.search(file.name))


def validation_beside(images: Path) -> Path | None:
    """The validation images that go with a file of training images."""
    before, train, after = images.name.lower().rpartition("train")
    return _either_form(images.parent, [before + split + after for split in _SPLITS["val"].split("|") if train])


def read_pair(images: Path) -> InMemory:
    """An images file, with the labels from the file beside it."""
    pixels = read_idx(images, dimensions=3)
    name = _IMAGES.sub(r"labels\1idx1", images.name)
    beside = _either_form(images.parent, [name])
    if not beside:
        raise InputError(f"{images} has no labels; put {name} beside it")
    labels = read_idx(beside, dimensions=1)
    if len(labels) != len(pixels):
        raise InputError(
            f"{images} has {len(pixels):,} images but {beside.name} has {len(labels):,} labels; they must pair up"
        )
    return InMemory(str(images), labels.long(), numbered(int(labels.max()) + 1), pixels.unsqueeze(1))


def read_idx(path: Path, dimensions: int) -> Tensor:
    """An IDX file of bytes, plain or gzipped. Memory is taken only once the header agrees with the file's size."""
    try:
        with opened(path) as file:
            shape = _read_shape(file, path, dimensions)
            start, promised = file.tell(), math.prod(shape)
            if not (isinstance(file, gzip.GzipFile) and _trailer_agrees(path, start + promised)):
                _require_size(path, shape, held=file.seek(0, os.SEEK_END) - start)
                file.seek(start)
            content = np.empty(promised, np.uint8)
            held = sum(file.readinto(content[at : at + _CHUNK].data) for at in range(0, promised, _CHUNK))
            _require_size(path, shape, held + len(file.read(1)))  # reading past the end makes gzip check its CRC
    except MemoryError:
        raise InputError(f"{path} does not fit in memory; use a smaller data set") from None
    return torch.from_numpy(content).view(shape)


def _either_form(folder: Path, names: list[str]) -> Path | None:
    """The first of these files that is there, plain or gzipped, in any letter case."""
    files = files_named(folder, plain := list(map(plain_name, names)))
    return next((files[name] for name in plain if name in files), None)


def _read_shape(file: Binary, path: Path, dimensions: int) -> tuple[int, ...]:
    header = file.read(4 + 4 * dimensions)
    if len(header) < 4 + 4 * dimensions or header[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
        kind = "images" if dimensions == 3 else "labels"
        raise InputError(f"{path} is not an IDX file of 8-bit {kind}: it starts with {header[:8]!r}; check the file")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    if 0 in shape:
        raise InputError(f"{path} is empty: its header gives the shape {list(shape)}; check the file")
    return shape


def _trailer_agrees(path: Path, size: int) -> bool:
    """Whether a gzip file's last four bytes state this size, which spares unpacking it twice."""
    with path.open("rb") as file:
        packed = file.seek(-4, os.SEEK_END) + 4
        return int.from_bytes(file.read(), "little") == size and size <= packed * _BEST_GZIP_RATIO


def _require_size(path: Path, shape: tuple[int, ...], held: int) -> None:
    if held != math.prod(shape):
        raise InputError(
            f"{path} is damaged: its header promises {' x '.join(map(str, shape))} = {math.prod(shape):,} bytes, "
            f"but it holds {held:,}; fetch it again"
        )
