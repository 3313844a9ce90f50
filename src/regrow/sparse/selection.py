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

from regrow.base.group import Group
from regrow.sparse.pattern import chunks

_ROOM = 2**18  # for so many candidates beyond those wanted, memory is cheaper than selecting more often
_MARKS = 8  # for each member of a group; together they send about an eighth more candidates than are wanted


class Candidates(NamedTuple):
    """Rising positions, and their scores."""

    positions: NDArray[Any]
    scores: NDArray[Any]


def all_finite(tensor: Tensor) -> bool:
    """As `tensor.isfinite().all()`, in one pass and without a mask."""
    return all(map(math.isfinite, tensor.aminmax()))


def lowest(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` lowest of a row of scores, in rising order."""
    negated = -scores.numpy(force=True)
    return torch.from_numpy(np.flatnonzero(_highest(negated, count)[0]))


class RunningBest:
    """The `count` best of scores that arrive a run of positions at a time, in memory that follows `count`."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._limit = count + max(count // 2, min(count, _ROOM))
        self._floor = -math.inf
        self._positions: NDArray[Any] = np.empty(0, np.int32)
        self._scores: NDArray[Any] = np.empty(0, np.float32)
        self._length = 0

    @property
    def held(self) -> list[Candidates]:
        """What may still be among the best. The next offer overwrites it."""
        return [Candidates(self._positions[: self._length], self._scores[: self._length])]

    def offer(self, start: int, scores: Tensor, barred: Tensor | None = None) -> None:
        """Take the finite scores of the positions from `start`, which follow all earlier ones, but for the `barred`."""
        row = scores.detach().flatten()
        shortlist = self._shortlist if row.is_cpu else self._shortlist_on_device
        index_type = np.int32 if start + len(row) < 2**31 else np.int64
        taken: NDArray[Any] = np.empty(0, index_type) if barred is None else barred.numpy(force=True)
        for part in chunks(len(row)) if row.is_cpu else [slice(0, len(row))]:
            first = start + part.start
            low, high = taken.searchsorted(np.array([first, start + part.stop], taken.dtype))
            chosen, chosen_scores = shortlist(row[part], taken[low:high] - np.int64(first))
            self._hold(Candidates(chosen.astype(index_type) + first, chosen_scores))

    def of_all(self, group: Group) -> list[Candidates]:
        """What the members of a group hold, which were offered different positions. Collective.

        First each sends every `gap`th of its scores from the top. Each such mark vouches for `gap` candidates, so
        together they give a floor, below which nothing needs to travel.
        """
        (mine,) = self.held
        if group.size > 1 and (gap := self._count // (_MARKS * group.size)) > 1:
            marks = np.concatenate(group.all_gather_object(np.sort(mine.scores)[::-1][gap - 1 :: gap].copy()))
            if len(marks) >= (needed := -(-self._count // gap)):
                self._keep(mine.scores >= np.sort(marks)[-needed])
        return [run for held in group.all_gather_object(self.held) for run in held]

    def _shortlist(self, scores: Tensor, barred: NDArray[np.int64]) -> Candidates:
        row = scores.numpy()
        if not self._length and self._count < len(row) - len(barred):
            open_scores = row.copy()
            open_scores[barred] = -math.inf
            self._floor = float(_nth_highest(open_scores, self._count))
            passing = row >= self._floor
        else:
            passing = row > self._floor  # a score that only equals the floor loses to the earlier one that set it
        passing[barred] = False
        chosen = np.flatnonzero(passing)
        return Candidates(chosen, row[chosen])

    def _shortlist_on_device(self, scores: Tensor, barred: NDArray[np.int64]) -> Candidates:
        row = scores.index_fill(0, torch.from_numpy(barred).to(scores.device), -math.inf)
        cut = row.topk(min(self._count, len(row)), sorted=False).values.min()
        chosen = ((row >= cut) & (row > self._floor)).nonzero()[:, 0]
        return Candidates(chosen.numpy(force=True), row[chosen].numpy(force=True))

    def _hold(self, run: Candidates) -> None:
        self._positions = self._appended(self._positions, run.positions)
        self._scores = self._appended(self._scores, run.scores)
        self._length += len(run.positions)
        if self._length >= self._limit:
            chosen, self._floor = _highest(self._scores[: self._length], self._count)
            self._keep(chosen)

    def _appended(self, buffer: NDArray[Any], more: NDArray[Any]) -> NDArray[Any]:
        """The buffer with `more` after what it holds. Room that is never written to takes no memory."""
        end, dtype = self._length + len(more), np.promote_types(buffer.dtype, more.dtype)
        if end > len(buffer) or dtype != buffer.dtype:
            larger = np.empty(2 * max(end, self._limit), dtype)
            larger[: self._length] = buffer[: self._length]
            buffer = larger
        buffer[self._length : end] = more
        return buffer

    def _keep(self, chosen: NDArray[np.bool_]) -> None:
        self._length = 0
        for part in chunks(len(chosen)):
            indices = np.flatnonzero(chosen[part])
            for buffer in self._positions, self._scores:
                buffer[self._length : self._length + len(indices)] = buffer[part][indices]
            self._length += len(indices)


def best_positions(runs: Iterable[Candidates], count: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """The `count` best positions, in rising order, of what one or several `RunningBest` hold."""
    runs = [run for run in runs if len(run.positions)]
    if len(runs) == 1:
        positions, scores = runs[0]
        best = positions.copy() if len(positions) == count else positions[np.flatnonzero(_highest(scores, count)[0])]
        return torch.from_numpy(best).to(dtype)
    cut = _nth_highest(np.concatenate([run.scores for run in runs]), count)
    above = [run.positions[np.flatnonzero(run.scores > cut)] for run in runs]
    tied = np.concatenate([run.positions[run.scores == cut] for run in runs])
    tied.sort(kind="stable")  # linear on a few sorted runs
    chosen = np.concatenate([*above, tied[: count - sum(map(len, above))]])
    chosen.sort(kind="stable")
    return torch.from_numpy(chosen).to(dtype)


def _highest(scores: NDArray[Any], count: int) -> tuple[NDArray[np.bool_], float]:
    """A mask of the `count` highest scores, and the least of them."""
    cut = _nth_highest(scores.copy(), count)
    chosen = scores > cut
    chosen[np.flatnonzero(scores == cut)[: count - np.count_nonzero(chosen)]] = True
    return chosen, float(cut)


def _nth_highest(scratch: NDArray[Any], count: int) -> Any:
    scratch.partition(-count)
    return scratch[-count]
