"""What a model expects of its pixels, and how a picture of any size comes to be so."""

import math
from typing import Annotated, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from regrow.config.section import Section
from regrow.tasks.image.config import ImageDataSection

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


class Preprocessing(Section):
    """A stored format: checkpoints carry it as `pixels.json`."""

    shape: tuple[Literal[1, 3], PositiveInt, PositiveInt]
    """Channels, height and width."""
    mean: tuple[float, ...] = (0.0,)
    std: tuple[PositiveFloat, ...] = (1.0,)
    """Both by channel, in the units of the pixels."""
    center_crop: PositiveFloat = 1.0
    stretch: bool = False
    """Resize to the model's proportions, and not only crop to them."""
    resample: Image.Resampling = Image.Resampling.BILINEAR
    white: Annotated[int, Field(gt=0, le=255)] = 255
    bgr: bool = False

    def under(self, section: ImageDataSection) -> Self:
        """With what the `data` section says in place of its own."""
        size = {"shape": (self.shape[0], section.size, section.size)} if section.size else {}
        crop = {"center_crop": section.center_crop, "stretch": False} if section.center_crop else {}
        return self.model_copy(update=size | crop)

    @property
    def least_side(self) -> int:
        """As much of a picture's resolution as the smallest usual crop can use."""
        return 4 * max(self.shape[1:])

    def pixels(self, image: Image.Image, box: Box | None = None) -> np.ndarray:
        """The `box` of the picture, or else its centre, as uint8 of `shape`."""
        channels, height, width = self.shape
        image = image.resize((width, height), self.resample, box or self._centre(*image.size))
        pixels = np.atleast_3d(np.asarray(image.convert("RGB" if channels == 3 else "L"))).transpose(2, 0, 1)
        if self.white != 255:
            pixels = (pixels * (self.white / 255)).round().astype(np.uint8)
        return pixels[::-1] if self.bgr else pixels

    def _centre(self, width: int, height: int) -> Box:
        """What resizing and then cropping would keep. Resizing only that is faster, and safe for a long thin strip."""
        _, rows, columns = self.shape
        high, wide = (max(side, round(side / self.center_crop)) for side in (rows, columns))
        if not self.stretch:
            high, wide = max(high, wide * height // width), max(wide, high * width // height)
        left, top = (wide - columns) // 2, (high - rows) // 2
        return left * width / wide, top * height / high, (left + columns) * width / wide, (top + rows) * height / high


def pixel_statistics(pixels: Tensor) -> dict[str, tuple[float, ...]]:
    """Each channel's `mean` and `std`. Summed as integers, they are the same for any number of threads."""
    means, deviations = [], []
    for channel in pixels.unbind(1):
        counts = torch.bincount(channel.flatten()).tolist()
        n, total, squares = (sum(count * value**power for value, count in enumerate(counts)) for power in range(3))
        means.append(total / n)
        deviations.append(math.sqrt(n * squares - total**2) / n or 1.0)
    return {"mean": tuple(means), "std": tuple(deviations)}
