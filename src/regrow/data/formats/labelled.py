"""Labelled images: of one size in memory, or of any size in files."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from regrow.base.errors import InputError
from regrow.data.content import file_digests
from regrow.data.formats.images import Unreadable, read_image

_EMPTY = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class InMemory:
    """int64 `labels` index `classes`. `origin` is what messages call the images."""

    origin: str
    labels: Tensor
    classes: tuple[str, ...]
    pixels: Tensor
    """uint8, `[N, channels, height, width]`. If there are fewer images than labels, they repeat."""
    white: int = 255

    def take(self, indices: Tensor) -> Tensor:
        return self.pixels.index_select(0, indices % len(self.pixels))

    def open(self, index: int, least_side: int) -> Image.Image:
        pixels = self.pixels[index % len(self.pixels)].permute(1, 2, 0).squeeze(2).numpy()
        return Image.fromarray(pixels if self.white == 255 else (pixels * (255 / self.white)).round().astype(np.uint8))

    def subset(self, keep: Tensor) -> Self:
        return replace(self, labels=self.labels[keep], pixels=self.pixels[keep])

    def fingerprint(self) -> str:
        return _digest(str(list(self.pixels.shape)).encode(), self.pixels.contiguous().numpy().data, labels=self.labels)

    def former_fingerprint(self) -> str:
        return self.fingerprint()

    def digests(self) -> list[str]:
        return [hashlib.sha256(image).hexdigest() for image in self.pixels.contiguous().numpy()]


@dataclass(frozen=True)
class InFiles:
    """File `i` is `roots[homes[i]] / names[i]`. Unlike lists, arrays stay shared with forked workers."""

    origin: str
    labels: Tensor
    classes: tuple[str, ...]
    roots: tuple[Path, ...]
    homes: np.ndarray
    names: np.ndarray

    def path(self, index: int) -> Path:
        return self.roots[self.homes[index]] / os.fsdecode(self.names[index])

    def paths(self) -> list[str]:
        """As text, since a million `Path`s take seconds to make."""
        roots, names = list(map(str, self.roots)), map(os.fsdecode, self.names.tolist())
        return [f"{roots[home]}/{name}" for home, name in zip(self.homes.tolist(), names, strict=True)]

    def open(self, index: int, least_side: int) -> Image.Image:
        try:
            return read_image(self.path(index), least_side)
        except Unreadable as error:
            raise Unreadable(f"{error}; replace or remove it, or set data.skip_damaged") from None

    def subset(self, keep: Tensor) -> Self:
        return replace(self, labels=self.labels[keep], homes=self.homes[keep.numpy()], names=self.names[keep.numpy()])

    def fingerprint(self) -> str:
        return _digest("".join(self.digests()).encode(), labels=self.labels)

    def former_fingerprint(self) -> str:
        """Version 0.1 knew files by their names and sizes."""
        sizes = np.array(list(map(os.path.getsize, self.paths())), "<i8")
        return _digest(b"\0".join(self.names.tolist()), sizes.data, labels=self.labels)

    def digests(self) -> list[str]:
        """Each file's SHA-256. A file that is empty or cannot be opened is refused now, and not hours into a run."""
        paths = self.paths()
        try:
            digests = file_digests(paths)
        except InputError:
            if closed := [index for index, path in enumerate(paths) if not os.access(path, os.R_OK)]:
                self.open(closed[0], 1)
            raise
        if _EMPTY in digests:
            self.open(digests.index(_EMPTY), 1)
        return digests


Images = InMemory | InFiles


def numbered(count: int) -> tuple[str, ...]:
    """The names of classes that have none."""
    return tuple(map(str, range(count)))


def classes_seen(images: Images) -> list[str]:
    return [images.classes[label] for label in images.labels.unique().tolist()]


def relabelled(images: Images, classes: Sequence[str], index_of: dict[str, int] | None = None) -> Images:
    """With labels that index `classes`. `index_of` maps the images' own class names, if those are others."""
    index_of = index_of or {name: index for index, name in enumerate(classes)}
    table = torch.tensor([index_of.get(name, -1) for name in images.classes])
    return replace(images, labels=table[images.labels], classes=tuple(classes))


def joined(parts: Sequence[Images]) -> Images:
    """One data set. Classes are matched by name."""
    first = parts[0]
    if len(parts) == 1:
        return first
    origin, names = ", ".join(part.origin for part in parts), dict.fromkeys(n for part in parts for n in part.classes)
    in_files = [part for part in parts if isinstance(part, InFiles)]
    classes = tuple(sorted(names) if in_files else names)
    labels = torch.cat([relabelled(part, classes).labels for part in parts])
    if len(in_files) == len(parts):
        homes = np.repeat(np.arange(len(parts)), [len(part.labels) for part in parts])
        files = np.concatenate([part.names for part in in_files])
        return InFiles(origin, labels, classes, tuple(part.roots[0] for part in in_files), homes, files)
    if in_files:
        raise InputError(f"class folders cannot be joined with CIFAR or IDX files ({origin}); give one kind")
    for part in parts:
        require_one_size(part, first)
    return InMemory(origin, labels, classes, torch.cat([part.pixels for part in parts if isinstance(part, InMemory)]))


def require_one_size(images: Images, others: Images) -> None:
    if isinstance(images, InMemory) and isinstance(others, InMemory):
        ours, theirs = (" x ".join(map(str, each.pixels.shape[2:])) for each in (images, others))
        if images.pixels.shape[1:] != others.pixels.shape[1:]:
            raise InputError(f"{images.origin} has images of {ours}, and the others are {theirs}; they must be alike")


def _digest(*content: bytes | memoryview, labels: Tensor) -> str:
    digest = hashlib.sha256()
    for part in (*content, labels.numpy().astype("<i8").data):
        digest.update(part)
    return digest.hexdigest()
