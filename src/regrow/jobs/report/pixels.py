"""For the image task's MLP: from the inputs of its first layer back to the pixels of the image."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from regrow.jobs.report.pictures import Cells
from regrow.jobs.report.runs import Run
from regrow.runs.checkpoint import checkpoints_of, read_some_tensors, verify


def first_layer(run: Run) -> str | None:
    """The layer that reads the pixels, if the model is an MLP."""
    if (run.settings.get("task"), run.settings.get("model.name")) != ("image", "mlp"):
        return None
    return "hidden1.linear" if run.settings.get("model.hidden") else "head.linear"


def as_images(run: Run, layer: str, frames: Sequence[Cells]) -> list[Cells]:
    """Values by input as values by pixel, summed over the channels. There are none while their order is unknown."""
    features = len(frames[0])
    for inputs in chain(_from_checkpoints(run, layer, features), _from_settings(run, features)):
        return [frame[inputs].sum(0) for frame in frames]
    return []


def _from_checkpoints(run: Run, layer: str, features: int) -> Iterator[NDArray[np.int64]]:
    """Which input each pixel is, by channel, row and column."""
    name = layer.replace("linear", "permute.order")
    for folder in reversed(checkpoints_of(run.path).values()):
        with suppress(ValueError, OSError, LookupError, TypeError):  # it is damaged, or a live run has removed it
            verify(folder)
            channels, height, width = json.loads((folder / "files/pixels.json").read_bytes())["shape"]
            order = read_some_tensors(folder, [name]).get(name, torch.arange(features))
            yield order.argsort().numpy().reshape(features).reshape(channels, height, width)


def _from_settings(run: Run, features: int) -> Iterator[NDArray[np.int64]]:
    """Before the first checkpoint, images whose pixels keep their order are taken to be square."""
    if run.settings.get("model.permute") or run.settings.get("model.pretrained"):
        return
    for channels in (1, 3):
        side = math.isqrt(features // channels)
        if channels * side * side == features:
            yield np.arange(features).reshape(channels, side, side)
