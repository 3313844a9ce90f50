"""From the `data` section to labelled images in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.download import downloaded
from regrow.tasks.image.idx import find_images, read_pair, validation_beside


@dataclass(frozen=True)
class Images:
    """uint8 `pixels` of shape `[N, channels, height, width]`, and their int64 `labels`."""

    pixels: Tensor
    labels: Tensor


def load_images(section: ImageDataSection) -> tuple[Images, Images | None]:
    """The training images, and the validation images if there are any."""
    if section.name == "digits" and not section.path:
        train, val = _digits()
        val_files = []
    else:
        files = [_images_file(path, "data.path") for path in section.path or [downloaded(str(section.name))]]
        train, val = _read(files), None
        val_files = [beside for file in files if (beside := validation_beside(file))]
    if section.val_path:
        val_files = [_images_file(path, "data.val_path") for path in section.val_path]
    if val_files:
        val = _read(val_files, like=train)
        if unseen := sorted(set(val.labels.unique().tolist()) - set(train.labels.unique().tolist())):
            raise InputError(
                f"the validation data ({', '.join(map(str, val_files))}) has classes that the training data lacks: "
                f"{unseen}; check that the two belong together"
            )
    return train, val


def _digits() -> tuple[Images, Images | None]:
    """scikit-learn's 1,797 digits. Every fifth of each class validates, whatever the seed."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels, labels = torch.tensor(digits.images).to(torch.uint8).unsqueeze(1), torch.tensor(digits.target).long()
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    for digit in labels.unique():
        held_out[(labels == digit).nonzero()[4::5]] = True
    return Images(pixels[~held_out], labels[~held_out]), Images(pixels[held_out], labels[held_out])


def _images_file(path: Path, key: str) -> Path:
    if not path.exists():
        raise InputError(f"{key}: {path} does not exist; give a folder of IDX files")
    if not path.is_dir():
        return path
    split, example = ("train", "train") if key == "data.path" else ("val", "t10k")
    found = find_images(path, split)
    if not found:
        raise InputError(f"{key}: {path} has no {example}-images-idx3-ubyte, plain or .gz; give the folder that has it")
    return found


def _read(files: Sequence[Path], like: Images | None = None) -> Images:
    parts = [Images(*read_pair(file)) for file in files]
    size = (like or parts[0]).pixels.shape[2:]
    for file, part in zip(files, parts, strict=True):
        if part.pixels.shape[2:] != size:
            sizes = [" x ".join(map(str, each)) for each in (part.pixels.shape[2:], size)]
            raise InputError(f"{file} has images of {sizes[0]}, and the others are {sizes[1]}; they must be one size")
    if len(parts) == 1:
        return parts[0]
    return Images(torch.cat([part.pixels for part in parts]), torch.cat([part.labels for part in parts]))
