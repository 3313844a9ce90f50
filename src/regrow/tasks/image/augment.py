"""Crops, flips and mixing. What happens to a sample depends on the seed, the epoch and its index alone."""

import math
import random
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from regrow.base.seeding import derive_seed
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.inputs import WHOLE_BLEND
from regrow.tasks.image.preprocessing import Box

_WIDEST = 4 / 3
_ATTEMPTS = 10


@dataclass(frozen=True)
class Augmenter:
    """One epoch's draws, made for all its `count` samples at once, so that a batch only looks them up."""

    section: ImageDataSection
    count: int
    height: int
    width: int
    seed: int | str
    epoch: int

    def resized_crop(self, index: int, width: int, height: int) -> Box:
        """A box of random area and proportions in a picture of this size, or the middle of one too long for any."""
        draws = random.Random(derive_seed(self.seed, "resized crop", self.epoch, index))
        for _ in range(_ATTEMPTS):
            area, ratio = width * height * draws.uniform(self.section.min_area, 1), _WIDEST ** draws.uniform(-1, 1)
            wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < wide <= width and 0 < high <= height:
                left, top = draws.randint(0, width - wide), draws.randint(0, height - high)
                return left, top, left + wide, top + high
        wide, high = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
        return (width - wide) / 2, (height - high) / 2, (width + wide) / 2, (height + high) / 2

    def shift_and_flip(self, pixels: Tensor, indices: Tensor) -> Tensor:
        """May write to `pixels`. NumPy moves bytes about several times faster than PyTorch does."""
        batch, chosen = pixels.numpy(), indices.numpy()
        if self.section.crop == "padded":
            border = self.section.padding
            padded = np.zeros((*batch.shape[:2], self.height + 2 * border, self.width + 2 * border), np.uint8)
            padded[:, :, border:-border, border:-border] = batch
            windows = sliding_window_view(padded, (self.height, self.width), axis=(2, 3))
            top, left = self._shifts[chosen].T
            batch = windows[np.arange(len(batch)), :, top, left]
        if self.section.flip:
            flipped = self._flips[chosen]
            batch[flipped] = batch[flipped][..., ::-1]
        return torch.from_numpy(batch)

    @cached_property
    def _shifts(self) -> np.ndarray:
        return self._draws("shift").randint(2 * self.section.padding + 1, size=(self.count, 2), dtype=np.int16)

    @cached_property
    def _flips(self) -> np.ndarray:
        return self._draws("flip").random_sample(self.count) < 0.5

    @cached_property
    def mixing(self) -> list[Tensor]:
        """For each sample: its partner, the box and blend as in `Mixed`, and the partner's share of the label.

        Partners come from the whole data set and not the batch, so that `batch.micro` plays no part.
        """
        draws, mixup, cutmix = self._draws("mix"), self.section.mixup, self.section.cutmix
        is_cut = draws.random_sample(self.count) < (0.5 if mixup and cutmix else bool(cutmix))
        alpha = np.where(is_cut, cutmix, mixup)
        wanted, size = draws.beta(alpha, alpha), np.array([self.height, self.width])
        centres, halves = draws.random_sample((self.count, 2)) * size, np.sqrt(wanted)[:, None] * size / 2
        corners = np.hstack([centres - halves, centres + halves]).round().clip(0, np.tile(size, 2))
        boxes = np.where(is_cut[:, None], corners, [0, 0, *size]).astype(np.int32)
        blends = (np.where(is_cut, 1, wanted) * WHOLE_BLEND).round().astype(np.int32)
        shares = (boxes[:, 2:] - boxes[:, :2]).prod(1) / size.prod() * blends / WHOLE_BLEND
        tables = draws.permutation(self.count), boxes, blends, shares.astype(np.float32)
        return list(map(torch.from_numpy, tables))

    def _draws(self, purpose: str) -> np.random.RandomState:
        """NumPy promises never to change what this older generator draws."""
        return np.random.RandomState(derive_seed(self.seed, purpose, self.epoch) >> 31)
