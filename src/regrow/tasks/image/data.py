"""Images held in memory as bytes, and standardised a micro-batch at a time."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from regrow.engine.task import BatchedData
from regrow.tasks.image.sources import Images


def pixel_statistics(pixels: Tensor) -> dict[str, list[float]]:
    """Each channel's `mean` and `std`. Summed as integers, they are the same for any number of threads."""
    means, deviations = [], []
    for channel in pixels.unbind(1):
        counts = torch.bincount(channel.flatten()).tolist()
        n, total, squares = (sum(count * value**power for value, count in enumerate(counts)) for power in range(3))
        means.append(total / n)
        deviations.append(math.sqrt(n * squares - total**2) / n or 1.0)
    return {"mean": means, "std": deviations}


class ImageData(BatchedData):
    def __init__(self, images: Images, mean: Sequence[float], std: Sequence[float]) -> None:
        self._pixels, self._labels = images.pixels, images.labels
        self._mean, self._std = (torch.tensor(values, dtype=torch.float32).view(-1, 1, 1) for values in (mean, std))

    def __len__(self) -> int:
        return len(self._labels)

    def fetch(self, indices: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
        pixels = self._pixels.index_select(0, indices).float()
        return pixels.sub_(self._mean).div_(self._std), self._labels.index_select(0, indices)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(list(self._pixels.shape)).encode())
        digest.update(self._pixels.contiguous().numpy().data)
        digest.update(self._labels.numpy().astype("<i8").data)
        return digest.hexdigest()
