"""The k highest scores, with ties going to the lowest position. `torch.topk` breaks ties as it pleases.

The work is done on the CPU in NumPy, which selects and filters several times faster than PyTorch does there. A GPU
sends only the scores that have a chance.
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
        skipped = torch.empty(0, dtype=torch.int64, device="cpu") if barred is None else barred.long() - start
        shortlist = self._shortlist if scores.is_cpu else self._shortlist_on_device
        chosen, chosen_scores = shortlist(scores.detach().flatten(), skipped.to(scores.device))
        self.held.append(Candidates(chosen + start, chosen_scores))
        if sum(len(run.positions) for run in self.held) >= 2 * self._count:
            self.held = [_merge(self.held, self._count)]
            self._floor = float(self.held[0].scores.min())

    def _shortlist(self, scores: Tensor, barred: Tensor) -> Candidates:
        row, skipped = scores.numpy(), barred.numpy()
        if not self.held and self._count < len(row) - len(skipped):
            open_scores = row.copy()
            open_scores[skipped] = -math.inf
            open_scores.partition(-self._count)
            self._floor = float(open_scores[-self._count])
            passing = row >= self._floor
        else:
            passing = row > self._floor  # a score that only equals the floor loses to the earlier one that set it
        passing[skipped] = False
        chosen = np.flatnonzero(passing)
        return Candidates(chosen, row[chosen])

    def _shortlist_on_device(self, scores: Tensor, barred: Tensor) -> Candidates:
        row = scores.index_fill(0, barred, -math.inf)
        cut = row.topk(min(self._count, len(row)), sorted=False).values.min()
        chosen = ((row >= cut) & (row > self._floor)).nonzero()[:, 0]
        return Candidates(chosen.numpy(force=True), row[chosen].numpy(force=True))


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
