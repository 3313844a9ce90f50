"""What became of a run's sparse layers: their density, their turnover, and their pattern over time."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from regrow.base.errors import InputError
from regrow.jobs.report.curves import thin
from regrow.jobs.report.pictures import Cells, Pattern
from regrow.jobs.report.runs import Run
from regrow.runs.checkpoint import checkpoints_of, read_some_tensors, verify
from regrow.runs.patterns import patterns_of, read_pattern
from regrow.sparse.pattern import Grid
from regrow.sparse.stored import read_description
from regrow.tasks.registry import spec_of

_FRAMES = 6
_TREND_POINTS = 24

T = TypeVar("T")
log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Layer:
    """As it was last saved."""

    name: str
    grid: Grid
    nonzeros: int
    new: float | None
    """The share of its blocks that the earliest saved pattern did not have."""
    turnover: float | None
    """The mean share that a regrowth moved."""
    trend: list[float]
    """That share from the first regrowth to the last."""

    @property
    def density(self) -> float:
        return self.nonzeros / self.grid.shape.numel()


@dataclass
class History:
    steps: list[int] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    matrices: dict[str, list[Cells]] = field(default_factory=dict)
    """For some or all of the layers, the binned matrix at each of the steps."""
    pixels: list[Cells] = field(default_factory=list)
    """For an MLP on images, the connections of each pixel at each of the steps."""


def history(run: Run, most_pictured: int) -> History:
    """From a few of the run's patterns, spread over its length. Only the first and one other are held at a time."""
    found, inputs = History(), []
    reads_pixels = spec_of(run.settings.get("task")).pixel_layer(run.settings)
    first: dict[str, Pattern] = {}
    last = first
    for step, last in _patterns(run.path):
        first = first or last
        found.steps.append(step)
        for name in _spread(list(last), most_pictured):
            found.matrices.setdefault(name, []).append(last[name].binned())
        if reads_pixels in last:
            inputs.append(last[reads_pixels].per_input())
    found.layers = [_layer(run, name, first[name], pattern) for name, pattern in last.items()]
    if reads_pixels and inputs and (order := _pixel_order(run, reads_pixels, len(inputs[0]))) is not None:
        found.pixels = [frame[order].sum(0) for frame in inputs]
    return found


def _patterns(run: Path) -> Iterator[tuple[int, dict[str, Pattern]]]:
    """A damaged one is passed over with a warning, and one that a live run has just removed without."""
    grids: dict[str, Grid] = {}
    for step, path in _spread(list(patterns_of(run).items()), _FRAMES):
        try:
            patterns = {}
            for name, (description, positions) in read_pattern(path).items():
                grid, count = read_description(name, description)
                grid.check(positions, count, f"{path}: {name}")
                patterns[name] = Pattern(grid, positions.long().numpy())
            its_grids = {name: pattern.grid for name, pattern in patterns.items()}
            if its_grids != (grids := grids or its_grids):
                raise InputError(f"{path} has other layers than the run began with")
        except InputError as error:
            if path.exists():
                log.warning(f"{error}; the report leaves it out")
        else:
            yield step, patterns


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly, from the first to the last."""
    return [items[round(index)] for index in np.linspace(0, len(items) - 1, min(most, len(items)))]


def _layer(run: Run, name: str, first: Pattern, last: Pattern) -> Layer:
    new = None if first is last else float(np.isin(last.positions, first.positions, invert=True, kind="sort").mean())
    moved = run.series.get(f"regrowth.layers.{name}", np.empty((0, 3)))
    moved = moved[np.isfinite(moved[:, 2])]
    trend = thin(moved[:, [0, 1, 2, 2, 2]], _TREND_POINTS)[:, 2].tolist()
    return Layer(name, last.grid, last.nonzeros, new, float(moved[:, 2].mean()) if trend else None, trend)


def _pixel_order(run: Run, layer: str, features: int) -> NDArray[np.int64] | None:
    """Which input each pixel is, by channel, row and column, if that is known."""
    name = layer.replace("linear", "permute.order")
    for folder in reversed(checkpoints_of(run.path).values()):
        with suppress(ValueError, OSError, LookupError, TypeError):  # it is damaged, or a live run has removed it
            verify(folder)
            channels, height, width = json.loads((folder / "files/pixels.json").read_bytes())["shape"]
            order = read_some_tensors(folder, [name]).get(name, torch.arange(features))
            return order.argsort().numpy().reshape(features).reshape(channels, height, width)
    # Before the first checkpoint, images whose pixels keep their order are taken to be square.
    if not (run.settings.get("model.permute") or run.settings.get("model.pretrained")):
        for channels in (1, 3):
            side = math.isqrt(features // channels)
            if channels * side * side == features:
                return np.arange(features).reshape(channels, side, side)
    return None
