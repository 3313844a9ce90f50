"""Micro-batches of images, as bytes in the model's shape."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.base.task import BatchedData
from regrow.data.formats.labelled import Images, InMemory
from regrow.tasks.image.augment import Augmenter
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.inputs import Mixed, Unmade
from regrow.tasks.image.preprocessing import Preprocessing

_MOST_REMEMBERED = 256 << 20
_NO_AUGMENTATION = ImageDataSection()


class MixedLabels(NamedTuple):
    """Each image's own label, its partner's, and the partner's share of the target."""

    own: Tensor
    partners: Tensor
    shares: Tensor


class ImageData(BatchedData):
    """`augmentation` is the `data` section, for training. A small data set is decoded only once in each process."""

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        augmentation: ImageDataSection = _NO_AUGMENTATION,
        seed: int | str = 0,
    ) -> None:
        self._images, self._preprocessing, self._section, self._seed = images, preprocessing, augmentation, seed
        self._fitting = images if isinstance(images, InMemory) and _fits(images, preprocessing) else None
        self._remembers = len(self) * np.prod(preprocessing.shape) <= _MOST_REMEMBERED
        self._remembered: dict[int, np.ndarray] = {}
        self._augmenter: Augmenter | None = None

    def __len__(self) -> int:
        return len(self._images.labels)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_remembered": {}, "_augmenter": None}

    def fetch(self, indices: Tensor, epoch: int) -> tuple[Tensor | Mixed, Tensor | MixedLabels]:
        if not (self._augmenter and self._augmenter.epoch == epoch):
            self._augmenter = Augmenter(self._section, len(self), *self._preprocessing.shape[1:], self._seed, epoch)
        pixels, labels = self._augmented(indices, self._augmenter), self._images.labels.index_select(0, indices)
        if not (self._section.mixup or self._section.cutmix):
            return pixels, labels
        partners, boxes, blends, shares = (table[indices] for table in self._augmenter.mixing)
        mixed = Mixed(pixels, self._augmented(partners, self._augmenter), boxes, blends)
        return mixed, MixedLabels(labels, self._images.labels[partners], shares)

    def fingerprint(self) -> str:
        return self._images.fingerprint()

    def former_fingerprint(self) -> str:
        return self._images.former_fingerprint()

    def unaugmented(self, indices: Tensor) -> Tensor:
        if self._fitting:
            return self._fitting.take(indices)
        return torch.from_numpy(np.stack([self._centre(index) for index in indices.tolist()]))

    def _augmented(self, indices: Tensor, augmenter: Augmenter) -> Tensor:
        if self._section.crop == "resized":
            pixels = torch.from_numpy(np.stack([self._resized_crop(index, augmenter) for index in indices.tolist()]))
        else:
            pixels = self.unaugmented(indices)
        moves = self._section.flip or self._section.crop == "padded"
        return augmenter.shift_and_flip(pixels, indices) if moves else pixels

    def _resized_crop(self, index: int, augmenter: Augmenter) -> np.ndarray:
        image = self._images.open(index, self._preprocessing.least_side)
        return self._preprocessing.pixels(image, augmenter.resized_crop(index, *image.size))

    def _centre(self, index: int) -> np.ndarray:
        pixels = self._remembered.get(index)
        if pixels is None:
            pixels = self._preprocessing.pixels(self._images.open(index, self._preprocessing.least_side))
            if self._remembers:
                self._remembered[index] = pixels
        return pixels


def _fits(images: InMemory, preprocessing: Preprocessing) -> bool:
    """Whether preprocessing would leave the images as they are."""
    wanted = preprocessing.shape, preprocessing.white, preprocessing.center_crop, preprocessing.bgr
    return wanted == (images.pixels.shape[1:], images.white, 1, False)


@dataclass(frozen=True)
class MadeOnDevice(BatchedData):
    """Generated images that the model's first block makes on its device, so that only labels are sent there."""

    labels: Tensor
    shape: tuple[int, ...]
    is_random: bool

    def __len__(self) -> int:
        return len(self.labels)

    def fetch(self, indices: Tensor, epoch: int) -> tuple[Unmade, Tensor]:
        return Unmade(indices, self.shape, self.is_random), self.labels[indices]

    def fingerprint(self) -> str:
        return f"{len(self)} generated images of {list(self.shape)}"
