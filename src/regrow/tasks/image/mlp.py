"""The multilayer perceptron, as one block for each linear layer."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.seeding import generator_at
from regrow.model.initial import redrawable
from regrow.tasks.image.config import ImageModelSection
from regrow.tasks.image.inputs import Normalize
from regrow.tasks.image.preprocessing import Preprocessing


class Permute(nn.Module):
    """Feature `i` of the output is feature `order[i]` of the input."""

    order: Tensor

    def __init__(self, order: Tensor) -> None:
        super().__init__()
        self.register_buffer("order", order)

    def forward(self, features: Tensor) -> Tensor:
        return features.index_select(1, self.order)


def mlp(section: ImageModelSection, preprocessing: Preprocessing, classes: int, seed: int | str) -> nn.Sequential:
    """Blocks `hidden1`, `hidden2`, ... and `head`."""
    shape = preprocessing.shape
    before: dict[str, nn.Module] = {"normalize": Normalize(preprocessing), "flatten": nn.Flatten()}
    if section.permute == "tiles":
        before["permute"] = Permute(_tile_order(shape, section.tile))
    elif section.permute == "random":
        before["permute"] = Permute(torch.randperm(math.prod(shape), generator=generator_at(seed, "pixel order")))

    blocks: OrderedDict[str, nn.Module] = OrderedDict()
    for number, sizes in enumerate(pairwise([math.prod(shape), *section.hidden, classes]), start=1):
        layers = OrderedDict(before if number == 1 else {}, linear=redrawable(partial(nn.Linear, *sizes)))
        is_head = number > len(section.hidden)
        if not is_head:
            layers["relu"] = nn.ReLU()
            if section.dropout:
                layers["dropout"] = nn.Dropout(section.dropout)
        blocks["head" if is_head else f"hidden{number}"] = nn.Sequential(layers)
    return nn.Sequential(blocks)


def pixel_layer(settings: Mapping[str, Any]) -> str | None:
    """The first linear layer, if a run with these dotted settings has an MLP."""
    if settings.get("model.name") != "mlp":
        return None
    return "hidden1.linear" if settings.get("model.hidden") else "head.linear"


def _tile_order(shape: Sequence[int], tile: int) -> Tensor:
    """Tiles row by row, each with all its channels. Those at the right and bottom edges may be smaller."""
    _, rows, columns = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    return (rows // tile * shape[2] + columns // tile).flatten().argsort(stable=True)
