"""The charts' data: a curve for each run and each group, with a bounded number of points."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regrow.jobs.report.groups import Group
from regrow.jobs.report.runs import Series
from regrow.runs.scores import is_score

Curve = NDArray[np.float64]
"""A row for each point: step, seconds, value, and the low and high edge of its band."""

_POINTS_A_CHART = 6000
_POINTS_A_CURVE = (40, 400)
_PARTS = {"train": "Training", "val": "Validation"}
_TITLES = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
    "regrowth.moved": "Turnover at each regrowth",
    "samples_per_second": "Samples a second",
    "tokens_per_second": "Tokens a second",
    "memory": "Peak memory of the largest process",
    "device_memory": "Peak device memory",
}
_UNITS = {"regrowth.moved": ("%", 100), "memory": ("MiB", 2**-20), "device_memory": ("MiB", 2**-20)}


def charts(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """For each quantity that any run has logged, the curves of each group: its runs', and the mean of several."""
    runs = [run for group in groups for run in group.runs]
    most = int(np.clip(_POINTS_A_CHART // len(runs), *_POINTS_A_CURVE))
    drawn = []
    for key, title in _titles({key: None for run in runs for key in run.series}).items():
        unit, scale = _UNITS.get(key, ("", 1))
        curves = []
        for group in groups:
            logged = {run.name: run.series[key] * (1, 1, scale) for run in group.runs if key in run.series}
            each = {name: _plain(thin(series[:, [0, 1, 2, 2, 2]], most)) for name, series in logged.items()}
            mean = _plain(thin(across_seeds(list(logged.values())), most)) if len(logged) > 1 else None
            curves.append({"runs": each, "mean": mean})
        drawn.append({"key": key, "title": title, "unit": unit, "from_zero": not is_score(key), "groups": curves})
    return drawn


def across_seeds(runs: Sequence[Series]) -> Curve:
    """At each step, the mean and sample standard deviation of the runs that span it, and their mean seconds."""
    steps = np.unique(np.concatenate([series[:, 0] for series in runs]))
    spans = np.array([(series[0, 0] <= steps) & (steps <= series[-1, 0]) for series in runs])
    seconds, values = (np.array([np.interp(steps, each[:, 0], each[:, column]) for each in runs]) for column in (1, 2))
    mean = values.mean(0, where=spans)
    spread = np.sqrt(np.square(values - mean).sum(0, where=spans) / np.maximum(spans.sum(0) - 1, 1))
    return np.column_stack([steps, seconds.mean(0, where=spans), mean, mean - spread, mean + spread])


def thin(curve: Curve, most: int) -> Curve:
    """Neighbouring points become their mean, with a band that spans theirs, so that no spike is lost."""
    if len(curve) <= most:
        return curve
    starts = np.append(np.arange(most - 1) * (len(curve) - 1) // (most - 1), len(curve) - 1)  # the last stays itself
    means = np.add.reduceat(curve[:, :3], starts) / np.diff(starts, append=len(curve))[:, None]
    return np.column_stack([means, np.fmin.reduceat(curve[:, 3], starts), np.fmax.reduceat(curve[:, 4], starts)])


def _titles(keys: Iterable[str]) -> dict[str, str]:
    """In the order of the page, with each training score beside its validation score."""
    keys = list(keys)
    names = dict.fromkeys(["loss", *(key.partition(".")[2] for key in keys if is_score(key))])
    scores = {f"{part}.{name}": f"{word} {name.replace('_', ' ')}" for name in names for part, word in _PARTS.items()}
    return {key: title for key, title in (scores | _TITLES).items() if key in keys}


def _plain(curve: Curve) -> list[list[float | None]]:
    """Short JSON. A point whose band is empty leaves it out."""
    rows = [[round(step, 0), *(float(f"{x:.5g}") for x in rest)] for step, *rest in curve.tolist()]
    return [[x if math.isfinite(x) else None for x in (row if row[3] < row[4] else row[:3])] for row in rows]
