"""The k highest scores, with ties going to the lowest position. `torch.topk` breaks ties as it pleases."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_SAMPLE = 8192


def all_finite(tensor: Tensor) -> bool:
    """As `tensor.isfinite().all()`, in one pass and without a mask."""
    return all(map(math.isfinite, tensor.aminmax()))


def highest(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest of a row of scores, in rising order."""
    if count >= len(scores):
        return torch.arange(len(scores), device=scores.device)
    cut, above = _cut(scores, count)
    chosen = (scores >= cut).nonzero()[:, 0]
    if len(chosen) == count:
        return chosen
    tied = scores[chosen] == cut
    return chosen[~tied | (tied.cumsum(0) <= count - above)]


def _cut(scores: Tensor, count: int) -> tuple[Tensor, int]:
    """The `count`-th highest score, and how many are higher.

    `kthvalue` is slow, so a sample brackets the answer first. A misleading sample costs time and changes nothing.
    """
    near, above = scores, 0
    if len(scores) > 4 * _SAMPLE:
        strides = torch.arange(_SAMPLE, device=scores.device) * 2_654_435_761  # a prime: no column is favoured
        sample = scores[strides % len(scores)].sort(descending=True).values
        expected = count * _SAMPLE / len(scores)
        margin = 4 * math.sqrt(expected) + 4
        low = sample[min(int(expected + margin), _SAMPLE - 1)]
        higher = scores > (sample[int(expected - margin)] if expected > margin else math.inf)
        between = scores[(scores >= low) ^ higher]
        if 0 < count - (known := int(higher.count_nonzero())) <= len(between):
            near, above = between, known
    cut = near.kthvalue(len(near) - (count - above) + 1).values
    return cut, above + int((near > cut).count_nonzero())


class RunningBest:
    """The `count` best of scores that arrive a run of positions at a time, in memory that follows `count`."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._floor = -math.inf
        self.held: list[tuple[Tensor, Tensor]] = []
        """Pairs of positions and their scores, among which are the best so far."""

    def offer(self, start: int, scores: Tensor) -> None:
        """Take the scores of the positions from `start` on, which follow all earlier ones."""
        # A score that only equals the floor loses to the earlier position that set it.
        chosen = highest(scores, self._count) if not self.held else (scores > self._floor).nonzero()[:, 0]
        self.held.append((chosen + start, scores[chosen]))
        if sum(len(positions) for positions, _ in self.held) >= 2 * self._count:
            self.held = [best_of(self.held, self._count)]
        if len(self.held) == 1 and len(self.held[0][0]) == self._count:
            self._floor = float(self.held[0][1].min())


def best_of(runs: Iterable[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """The `count` best positions, in rising order, and their scores, from pairs of positions and scores."""
    positions, scores = map(torch.cat, zip(*runs, strict=True))
    if not bool((positions[1:] > positions[:-1]).all()):
        positions, order = positions.sort()
        scores = scores[order]
    chosen = highest(scores, count)
    return positions[chosen], scores[chosen]
