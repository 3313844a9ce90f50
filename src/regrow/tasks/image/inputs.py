"""The first layer of every classifier: it turns the loader's bytes into normalised floats."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrow.tasks.image.preprocessing import Preprocessing

WHOLE_BLEND = 1 << 16


class Mixed(NamedTuple):
    """Images to be mixed with their partners. All are integers, which no precision mode rounds."""

    pixels: Tensor
    partners: Tensor
    boxes: Tensor
    """`[rows, 4]`: the top, left, bottom and right of where the partner shows."""
    blends: Tensor
    """How strongly it shows there, out of `WHOLE_BLEND`."""

    def mix(self) -> Tensor:
        rows, columns = (torch.arange(side, device=self.pixels.device) for side in self.pixels.shape[2:])
        top, left, bottom, right = self.boxes.view(-1, 4, 1, 1, 1).unbind(1)
        inside = ((top <= rows[:, None]) & (rows[:, None] < bottom)) & ((left <= columns) & (columns < right))
        return self.pixels.float().lerp_(self.partners.float(), inside * (self.blends.view(-1, 1, 1, 1) / WHOLE_BLEND))


class Unmade(NamedTuple):
    """Generated images, to be made on the device that `indices` has been moved to."""

    indices: Tensor
    shape: tuple[int, ...]
    is_random: bool

    def make(self) -> Tensor:
        pixels = self.indices.new_empty((len(self.indices), *self.shape), dtype=torch.uint8)
        return pixels.random_() if self.is_random else pixels.zero_()


class Normalize(nn.Module):
    """Takes pixels `[rows, channels, height, width]` of any dtype. It adds nothing to the state dict."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing, *, channels_last: bool = False) -> None:
        super().__init__()
        self.channels_last = channels_last
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(preprocessing, name)).view(-1, 1, 1), persistent=False)

    def forward(self, pixels: Tensor | Mixed | Unmade) -> Tensor:
        if not isinstance(pixels, Tensor):
            pixels = pixels.mix() if isinstance(pixels, Mixed) else pixels.make()
        normal = (pixels.to(self.mean.dtype) - self.mean) / self.std
        return normal.contiguous(memory_format=torch.channels_last) if self.channels_last else normal
