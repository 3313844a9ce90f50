"""What the trackers are told of one step: numbers, a sample, and histograms small enough to send between processes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from regrow.runs.scores import leaves

_PIECE = 2**18


class Histogram(NamedTuple):
    """Of the finite values, in equal bins from the least to the greatest. Without any, there are no bins."""

    counts: list[int]
    edges: list[float]
    statistics: dict[str, float]


@np.errstate(all="ignore")
def histogram(tensor: Tensor, bins: int, scale: float = 1.0) -> Histogram:
    """That of `tensor / scale`. It is worked out on the host in float64, so the device and the threads play no part."""
    values = tensor.detach().cpu().reshape(-1)

    def pieces() -> Iterator[NDArray[np.float64]]:
        for piece in values.split(_PIECE):
            wide = piece.double().numpy()
            if len(finite := wide[np.isfinite(wide)]):
                yield finite / scale

    count, total, low, high = 0, 0.0, math.inf, -math.inf
    for piece in pieces():
        count, total = count + len(piece), total + float(piece.sum())
        low, high = min(low, float(piece.min())), max(high, float(piece.max()))
    lost = {"not_finite": 1 - count / len(values)} if count < len(values) else {}
    if not count:
        return Histogram([], [], lost)

    mean, bins = total / count, bins if low < high else 1
    counts, squares, zeros = np.zeros(bins, np.int64), 0.0, 0
    for piece in pieces():
        places = ((piece - low) * bins / (high - low or 1)).astype(np.int64)
        counts += np.bincount(places.clip(0, bins - 1), minlength=bins)
        squares += float(np.square(piece - mean).sum())
        zeros += len(piece) - int(np.count_nonzero(piece))
    statistics = {"mean": mean, "std": math.sqrt(squares / count), "min": low, "max": high, "zeros": zeros / count}
    return Histogram(counts.tolist(), np.linspace(low, high, bins + 1).tolist(), statistics | lost)


@dataclass(frozen=True)
class Entry:
    """Names are paths, such as `train/loss`."""

    step: int
    scalars: Mapping[str, float]
    histograms: Mapping[str, Histogram]
    sample: Mapping[str, str] | None
    """A `prediction` and its `target`."""

    @classmethod
    def of(
        cls, step: int, line: Mapping[str, Any], histograms: Mapping[str, Histogram], sample: Mapping[str, str] | None
    ) -> Self:
        """`line` is all that the step added to the metrics. A histogram's statistics join its scalars."""
        statistics = {name: histogram.statistics for name, histogram in histograms.items()}
        scalars = numbers_in({**line, **statistics})
        scalars.pop("step", None)
        return cls(step, scalars, {name: each for name, each in histograms.items() if each.counts}, sample)


def numbers_in(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The numbers in nested mappings, by their paths."""
    return {path: value for path, value in leaves(values, prefix, "/") if isinstance(value, int | float)}
