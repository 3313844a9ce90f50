"""Puts the image task together."""

import json
from collections.abc import Mapping
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from regrow.engine.task import Extras, Task
from regrow.tasks.image.config import ImageConfig
from regrow.tasks.image.data import ImageData, pixel_statistics
from regrow.tasks.image.mlp import mlp
from regrow.tasks.image.sources import load_images

# Checkpoints carry the training set's statistics, so that other data is scaled as the model knows it.
_STATISTICS = "pixels.json"


def make(config: ImageConfig, files: Mapping[str, bytes]) -> Task:
    train, val = load_images(config.data)
    stored = files.get(_STATISTICS) or json.dumps(pixel_statistics(train.pixels)).encode()
    statistics = json.loads(stored)
    return Task(
        model=mlp(config.model, train.pixels.shape[1:], int(train.labels.max()) + 1, config.seed),
        train=ImageData(train, **statistics),
        val=ImageData(val, **statistics) if val else None,
        loss=partial(F.cross_entropy, label_smoothing=config.model.label_smoothing),
        metrics=_accuracy,
        _extras=Extras(from_scratch=True, dense=("head",), files={_STATISTICS: stored}),
    )


def _accuracy(logits: Tensor, labels: Tensor) -> dict[str, tuple[Tensor, int]]:
    return {"accuracy": ((logits.argmax(1) == labels).sum(), len(labels))}
