"""From the `data` section to labelled images: which kind of data a path holds, and which part of it validates."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from regrow.base.errors import InputError
from regrow.base.rounding import ceil
from regrow.base.seeding import derive_seed, generator_at
from regrow.data.formats.archives import is_archive, unpacked
from regrow.data.formats.cifar import find_cifar, is_cifar, read_cifar
from regrow.data.formats.class_folders import find_class_folders, read_class_folders, without_damaged
from regrow.data.formats.idx import find_images, is_idx_images, read_pair, validation_beside
from regrow.data.formats.labelled import Images, InFiles, InMemory, classes_seen, joined, numbered, require_one_size
from regrow.data.paths import existing
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.download import downloaded

_HOLDOUT = 0.1
# The channels, side and classes of the generated images that stand in for each data set.
_LIKE = {
    "digits": (1, 8, 10),
    "mnist": (1, 28, 10),
    "fashion-mnist": (1, 28, 10),
    "cifar10": (3, 32, 10),
    "cifar100": (3, 32, 100),
    None: (3, 224, 1000),
}
_DISTINCT = 256
_EXPECTED = (
    "give a folder for each class with its images in it, CIFAR or IDX files under their usual names "
    "(data_batch_1, train-images-idx3-ubyte), or a tar or zip of those"
)

log = logging.getLogger("regrow")


class Splits(NamedTuple):
    """At least one of them is there."""

    train: Images | None
    val: Images | None


def require_data(section: ImageDataSection) -> None:
    """What can be checked without reading anything."""
    if not (section.name or section.path or section.val_path or section.generated):
        raise InputError("the image task needs data; give data.path, a data.name such as cifar10, or data.generated")
    for key, paths in (("data.path", section.path), ("data.val_path", section.val_path)):
        if missing := next((path for path in paths if not existing(path)), None):
            raise InputError(f"{key}: {missing} does not exist; {_EXPECTED}")


def load_images(section: ImageDataSection, former_seed: int | str | None = None) -> Splits:
    """Which images are held out follows from the data alone, unless the weights began as a run of version 0.1."""
    try:
        train, val = _load(section)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if train and not val:
        if section.holdout is None and isinstance(train, InMemory):
            log.warning(
                "No test file goes with %s; to score the run, give data.val_path or data.holdout.", train.origin
            )
        share = section.holdout if section.holdout is not None else _HOLDOUT if isinstance(train, InFiles) else 0
        return _hold_out(train, share, former_seed)
    if train and val:
        require_one_size(val, train)
        seen = set(classes_seen(train))
        if not section.class_map and (unseen := [name for name in classes_seen(val) if name not in seen]):
            raise InputError(
                f"the validation data ({val.origin}) has classes that the training data lacks: "
                f"{', '.join(unseen):.200}; check that the two belong together"
            )
        if former_seed is None and isinstance(train, InFiles) and isinstance(val, InFiles):
            train = _without_copies(train, val, is_chosen=bool(section.val_path))
    return Splits(train, val)


def generated_images(section: ImageDataSection, seed: int | str) -> Splits:
    """For measuring speed: a few distinct images that repeat, with random labels. A tenth as many validate."""
    channels, side, classes = _LIKE[section.name]
    side, count, generator = section.size or side, section.generated or 1, generator_at(seed, "generated")
    shape = (min(count, _DISTINCT), channels, side, side)
    pixels = torch.randint(256 if section.fill == "random" else 1, shape, dtype=torch.uint8, generator=generator)
    labels = torch.randint(classes, (count,), generator=generator)
    parts = (labels, labels[: -(-count // 10)])
    return Splits(*(InMemory("data.generated", part, numbered(classes), pixels) for part in parts))


def _load(section: ImageDataSection) -> Splits:
    apart = [_find(path, "data.val_path") for path in section.val_path]
    val_places = [place for train, val in apart for place in val or train]
    if section.name == "digits" and not section.path:
        digits = _digits()
        return Splits(digits.train, _read(val_places, section) or digits.val)
    paths = section.path or ([downloaded(section.name)] if section.name else [])
    found = [_find(path, "data.path") for path in paths]
    train_places = [place for train, _ in found for place in train]
    for inner in val_places:
        if outer := next((place for place in train_places if place.resolve() in inner.resolve().parents), None):
            raise InputError(f"data.val_path {inner} lies among the class folders of {outer}; move it out of there")
    val_places = val_places or [place for _, val in found for place in val]
    return Splits(_read(train_places, section), _read(val_places, section))


def _find(path: Path, key: str) -> tuple[list[Path], list[Path]]:
    """The files or folders with the training images at a path, and those with the validation images."""
    folder = unpacked(path) if is_archive(path) else path
    if not folder.is_dir():
        if not (path.is_file() and (is_cifar(path) or is_idx_images(path))):
            raise InputError(f"{key}: {path} is not a data set; {_EXPECTED}")
        return [path], _listed(validation_beside(path) if key == "data.path" and not is_cifar(path) else None)
    if key == "data.path" and (images := find_images(folder, "train")):
        return [images], _listed(validation_beside(images))
    if images := find_images(folder, "val"):
        return [], [images]
    if any(cifar := find_cifar(folder)):
        return cifar
    train, val = find_class_folders(folder)
    if train or val:
        return _listed(train), _listed(val)
    archives = [] if folder != path else sorted(filter(is_archive, folder.iterdir()))
    if len(archives) == 1:
        return _find(archives[0], key)
    if archives:
        raise InputError(f"{key}: {path} holds several archives, such as {archives[0].name}; give the one you mean")
    raise InputError(f"{key}: {path} has no labelled images; {_EXPECTED}")


def _listed(path: Path | None) -> list[Path]:
    return [path] if path else []


def _read(places: Sequence[Path], section: ImageDataSection) -> Images | None:
    parts: list[Images] = []
    for place in places:
        if not place.is_dir():
            parts.append(read_cifar(place) if is_cifar(place) else read_pair(place))
        elif section.skip_damaged:
            parts.append(without_damaged(read_class_folders(place)))
        else:
            parts.append(read_class_folders(place))
    return joined(parts) if parts else None


def _without_copies(train: InFiles, val: InFiles, *, is_chosen: bool) -> InFiles:
    """The training files that are not also validation files. A user may choose to validate on all of them."""
    taken = set(val.digests())
    keep = torch.tensor([digest not in taken for digest in train.digests()])
    if not keep.any():
        if not is_chosen:
            raise InputError(f"every image in {train.origin} is also in {val.origin}; give other images to validate on")
        log.warning("data.val_path holds all the images of %s, so the scores are those of training data.", train.origin)
        return train
    if copies := int((~keep).sum()):
        log.warning("%d of the images in %s are also validation images, and are not trained on.", copies, train.origin)
    return train.subset(keep)


def _hold_out(images: Images, share: float, former_seed: int | str | None) -> Splits:
    """That share of each class, rounded up, but never a class's last image. Copies of an image go where the first does.

    Files are ranked by name, so that adding or removing one does not move a run's training images into validation.
    Version 0.1 ranked them by the run's seed too, and took no notice of copies.
    """
    if not share:
        return Splits(images, None)
    keys: Iterable[int | str]
    keys = map(bytes.hex, images.names.tolist()) if isinstance(images, InFiles) else range(len(images.labels))
    order = torch.tensor([derive_seed(former_seed or 0, "holdout", key) for key in keys]).argsort(stable=True)
    originals = torch.arange(len(order))
    if former_seed is None:
        first: dict[str, int] = {}
        originals = torch.tensor([first.setdefault(digest, index) for index, digest in enumerate(images.digests())])
    ranked = order[originals[order] == order]
    labels = images.labels[ranked]
    held_out = torch.zeros(len(order), dtype=torch.bool)
    for members in ranked[labels.argsort(stable=True)].split(labels.bincount().tolist()):
        held_out[members[: min(ceil(share * len(members)), len(members) - 1)]] = True
    held_out = held_out[originals]
    if not (count := int(held_out.sum())):
        return Splits(images, None)
    log.info("No validation data is given, so %s of the %s images are held out.", f"{count:,}", f"{len(order):,}")
    return Splits(images.subset(~held_out), images.subset(held_out))


def _digits() -> Splits:
    """scikit-learn's 1,797 digits. Every fifth of each class validates, whatever the seed."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels, labels = torch.tensor(digits.images).to(torch.uint8).unsqueeze(1), torch.tensor(digits.target).long()
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    for digit in labels.unique():
        held_out[(labels == digit).nonzero()[4::5]] = True
    images = InMemory("digits", labels, numbered(10), pixels, white=16)
    return Splits(images.subset(~held_out), images.subset(held_out))
