"""Gradual pruning: when layers are cut, and which blocks they keep. The engine and `Regrower` both drive it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.rounding import ceil
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pattern import Grid, is_number
from regrow.sparse.pruning.threshold import counts_above_threshold, magnitudes
from regrow.sparse.selection import lowest


@dataclass(frozen=True)
class Target:
    """The densities between which a layer falls. Those that are `pooled` share their weights under one threshold."""

    grid: Grid
    start: float
    final: float
    pooled: bool


def pooled_weights(targets: Collection[Target], remaining: float) -> int:
    """What the pooled layers keep together, while this share of the fall is still to come."""
    pool = [target for target in targets if target.pooled]
    return ceil(math.fsum(_density(each, remaining) * each.grid.size * each.grid.block_area for each in pool))


@dataclass(frozen=True)
class PruningSchedule:
    """A cubic fall over the first `until * total_steps` steps (Zhu and Gupta, 2017). `t` counts completed steps."""

    targets: Mapping[str, Target]
    total_steps: int
    every: int = 100
    until: float = 0.5

    def __post_init__(self) -> None:
        if not (is_number(self.until) and 0 < self.until <= 1):
            raise InputError(f"prune_until is {self.until!r}; give a share of the run, such as 0.5")

    @property
    def end(self) -> int:
        """The `t` of the last cut."""
        return ceil(self.until * self.total_steps)

    def due(self, t: int) -> bool:
        return t == self.end or (0 < t < self.end and t % self.every == 0)

    def density(self, layer: str, t: int) -> float:
        return _density(self.targets[layer], self._remaining(t))

    def kept(self, layers: Mapping[str, SparseLayer], t: int, stages: Group) -> dict[str, Tensor]:
        """For each of this process's layers that has too many blocks, the rising indices of its largest.

        Every member of `stages`, which hold the other layers, calls it. It changes nothing.
        """
        targets = {name: target for name, target in self.targets.items() if name in layers}

        def scores_of(name: str) -> Tensor:
            layer = layers[name]
            return magnitudes(layer._grid.clip(layer._gathered(layer.values), layer.positions)).nan_to_num_(math.inf)

        counts = {name: target.grid.count(self.density(name, t)) for name, target in targets.items()}
        if budget := pooled_weights(self.targets.values(), self._remaining(t)):
            areas = {name: target.grid.block_area for name, target in targets.items() if target.pooled}
            counts |= counts_above_threshold(scores_of, areas, budget, stages)
        return {
            name: lowest(-scores_of(name), counts[name]).to(layers[name].positions.device)
            for name in targets
            if counts[name] < len(layers[name].positions)
        }

    def _remaining(self, t: int) -> float:
        return 0.0 if t >= self.end else (1 - t / (self.until * self.total_steps)) ** 3


def _density(target: Target, remaining: float) -> float:
    return min(target.final + (target.start - target.final) * remaining, 1.0)
