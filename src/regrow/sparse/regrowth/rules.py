"""Which connections go and which come. A method of regrowth is two scores."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.sparse.pattern import Grid

POOLINGS = ("sum", "avg", "max")


@dataclass(frozen=True, kw_only=True)
class ActiveBlocks:
    """A layer's N active blocks, for `Rule.drop` to read. Later releases may add fields."""

    layer: str
    """The layer's name in the model."""
    step: int
    """The step that has just ended, counted from 0."""
    generator: torch.Generator
    """A CPU generator, seeded by the run's seed, the step and the layer."""
    weights: Tensor
    """`[N, block outputs, block inputs]`, after the step's update."""
    gradient: Tensor
    """The step's gradient of `weights`."""
    slots: Mapping[str, Tensor]
    """The optimiser's state for `weights`, under the optimiser's own names, such as `exp_avg`."""
    _grid: Grid = field(repr=False)
    _positions: Tensor = field(repr=False)

    @property
    def rows(self) -> Tensor:
        """The block row of each block: `[N]`."""
        return self._positions // self._grid.columns

    @property
    def columns(self) -> Tensor:
        """The block column of each block: `[N]`."""
        return self._positions % self._grid.columns


@dataclass(frozen=True, kw_only=True)
class Tile:
    """R x C of a layer's blocks, active or not, for `Rule.grow` to read. Later releases may add fields."""

    layer: str
    """The layer's name in the model."""
    step: int
    """The step that has just ended, counted from 0."""
    generator: torch.Generator
    """A CPU generator, seeded by the run's seed, the step, the layer and the tile."""
    gradient: Tensor
    """The gradient that a dense layer would have had in this step: `[R, C, block outputs, block inputs]`."""
    _grid: Grid = field(repr=False)
    _rows: range = field(repr=False)
    _pooling: str = field(repr=False)

    @property
    def rows(self) -> Tensor:
        """The block row of each block: `[R, C]`."""
        rows = torch.arange(self._rows.start, self._rows.stop, device=self.gradient.device)
        return rows[:, None].expand(self.gradient.shape[:2])

    @property
    def columns(self) -> Tensor:
        """The block column of each block: `[R, C]`."""
        return torch.arange(self._grid.columns, device=self.gradient.device).expand(self.gradient.shape[:2])

    def pool(self, scores: Tensor) -> Tensor:
        """One score for each block from one for each weight, by the run's `pooling`, over what lies in the matrix."""
        grid = self._grid
        if grid.block == 1:
            return scores[..., 0, 0]
        entries: Tensor | int = grid.block_area
        if grid.clipped:
            inside = grid.inside(self.rows * grid.columns + self.columns)
            scores = scores.masked_fill(~inside, -math.inf if self._pooling == "max" else 0)
            entries = inside.sum((-2, -1)) if self._pooling == "avg" else entries
        if self._pooling == "max":
            return scores.amax(-2).amax(-1)
        sums = scores.sum(-2).sum(-1)
        return sums / entries if self._pooling == "avg" else sums


def weight_magnitude(active: ActiveBlocks) -> Tensor:
    return active.weights.abs().sum((1, 2), dtype=torch.promote_types(active.weights.dtype, torch.float32))


def gradient_magnitude(tile: Tile) -> Tensor:
    return tile.pool(tile.gradient.abs())


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A method of regrowth. The defaults are RigL, and `Rule(grow="random")` is SET.

    A block that goes cannot come back in the same regrowth. In RigL's reference code it can, and keeps its value.

    Scores must be finite, and ties go to the lowest position. Neither function may change what it is given, nor depend
    on anything else: each call happens on only one of the replicas.

    Attributes:
        drop: Takes `ActiveBlocks` and returns a score for each block, `[N]`. The lowest go.
        grow: Takes a `Tile` and returns a score for each block, `[R, C]`. Over all of a layer's tiles, the highest of
            the blocks that were inactive come. `"random"` draws them instead, and needs no dense gradient.
    """

    drop: Callable[[ActiveBlocks], Tensor] = weight_magnitude
    grow: Callable[[Tile], Tensor] | Literal["random"] = gradient_magnitude

    def __post_init__(self) -> None:
        if not callable(self.drop):
            raise InputError(f"Rule's drop is {self.drop!r}; give a function that scores the active blocks")
        if not callable(self.grow) and self.grow != "random":
            raise InputError(f"Rule's grow is {self.grow!r}; give a function that scores a tile, or 'random'")


_METHODS = {"rigl": Rule(), "set": Rule(grow="random"), "random": Rule(grow="random"), "static": None}


def find_rule(method: str | Rule) -> Rule | None:
    """The rule that `method` is or names. A static pattern has none."""
    if isinstance(method, Rule):
        return method
    name = str(method).lower()
    if name not in _METHODS:
        raise InputError(f"method is {method!r}, neither a built-in one nor a regrow.Rule; {suggest(name, _METHODS)}")
    return _METHODS[name]
