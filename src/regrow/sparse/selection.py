"""The k highest scores, with ties going to the lowest position. `torch.topk` breaks ties as it pleases.

The work is done on the CPU in NumPy, which selects and filters several times faster than PyTorch does there.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Candidates(NamedTuple):
    positions: NDArray[np.int64]
    scores: NDArray[Any]


def all_finite(tensor: Tensor) -> bool:
    """As `tensor.isfinite().all()`, in one pass and without a mask."""
    return all(map(math.isfinite, tensor.aminmax()))


def lowest(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` lowest of a row of scores, in rising order."""
    return torch.from_numpy(_highest(-scores.numpy(force=True), count))


class RunningBest:
    """The `count` best of scores that arrive a run of positions at a time, in memory that follows `count`."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._floor = -math.inf
        self.held: list[Candidates] = []

    def offer(self, start: int, scores: Tensor, barred: Tensor | None = None) -> None:
        """Take the finite scores of the positions from `start`, which follow all earlier ones, but for the `barred`."""
        row = scores.numpy(force=True).ravel()
        skipped = np.empty(0, np.int64) if barred is None else barred.numpy(force=True).astype(np.int64) - start
        if not self.held and self._count < len(row) - len(skipped):
            open_scores = row.copy()
            open_scores[skipped] = -math.inf
            open_scores.partition(-self._count)
            self._floor = open_scores[-self._count]
            passing = row >= self._floor
        else:
            passing = row > self._floor  # a score that only equals the floor loses to the earlier one that set it
        passing[skipped] = False
        chosen = np.flatnonzero(passing)
        self.held.append(Candidates(chosen + start, row[chosen]))
        if sum(len(run.positions) for run in self.held) >= 2 * self._count:
            self.held = [_merge(self.held, self._count)]
            self._floor = self.held[0].scores.min()


def best_positions(runs: Iterable[Candidates], count: int) -> Tensor:
    """The `count` best positions, in rising order, of what one or several `RunningBest` hold."""
    return torch.from_numpy(_merge(runs, count).positions)


def _merge(runs: Iterable[Candidates], count: int) -> Candidates:
    positions, scores = map(np.concatenate, zip(*runs, strict=True))
    order = positions.argsort(kind="stable")  # linear on a few sorted runs
    chosen = order[_highest(scores[order], count)]
    return Candidates(positions[chosen], scores[chosen])


def _highest(scores: NDArray[Any], count: int) -> NDArray[np.int64]:
    cut = np.partition(scores, -count)[-count]
    chosen = scores > cut
    chosen[np.flatnonzero(scores == cut)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)
