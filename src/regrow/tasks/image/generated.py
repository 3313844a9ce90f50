"""Made-up images, for measuring speed without any data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from regrow.base.seeding import generator_at
from regrow.base.task import BatchedData
from regrow.data.formats.labelled import InMemory, numbered
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.inputs import Unmade
from regrow.tasks.image.sources import Splits

# Channels, side and classes.
_LIKE = {
    "digits": (1, 8, 10),
    "mnist": (1, 28, 10),
    "fashion-mnist": (1, 28, 10),
    "cifar10": (3, 32, 10),
    "cifar100": (3, 32, 100),
    None: (3, 224, 1000),
}
_DISTINCT = 256


def generated_images(section: ImageDataSection, seed: int | str) -> Splits:
    """A few distinct images that repeat, under random labels. A tenth as many validate."""
    channels, side, classes = _LIKE[section.name]
    side, count, generator = section.size or side, section.generated or 1, generator_at(seed, "generated")
    shape = (min(count, _DISTINCT), channels, side, side)
    pixels = torch.randint(256 if section.fill == "random" else 1, shape, dtype=torch.uint8, generator=generator)
    labels = torch.randint(classes, (count,), generator=generator)
    parts = (labels, labels[: -(-count // 10)])
    return Splits(*(InMemory("data.generated", part, numbered(classes), pixels) for part in parts))


@dataclass(frozen=True)
class MadeOnDevice(BatchedData):
    """Only labels, and an order for the model's first block to make the pixels."""

    labels: Tensor
    shape: tuple[int, ...]
    is_random: bool

    def __len__(self) -> int:
        return len(self.labels)

    def fetch(self, indices: Tensor, epoch: int) -> tuple[Unmade, Tensor]:
        return Unmade(indices, self.shape, self.is_random), self.labels[indices]

    def fingerprint(self) -> str:
        return f"{len(self)} generated images of {list(self.shape)}"
