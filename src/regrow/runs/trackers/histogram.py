"""A tensor's distribution, small enough to send between processes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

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
