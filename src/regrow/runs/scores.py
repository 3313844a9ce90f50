"""The numbers in a run's records, and their mean and spread over several runs."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Figure(NamedTuple):
    mean: float
    std: float | None
    """The sample standard deviation, which one run does not have."""


def mean_and_std(values: Sequence[float]) -> Figure:
    if len(set(values)) == 1 and not math.isnan(values[0]):  # the mean of equal numbers may round to another
        return Figure(values[0], 0.0 if len(values) > 1 else None)
    return Figure(float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None)


def is_score(key: str) -> bool:
    return key.startswith(("train.", "val.")) and key not in ("train.loss_std", "val.count")


def floats_in(record: Mapping[str, Any]) -> dict[str, float]:
    """By dotted key. A number that is not finite, which JSON stores as null, becomes NaN."""
    return {
        key: float(value) if value is not None and abs(value) <= sys.float_info.max else math.nan
        for key, value in leaves(record)
        if value is None or isinstance(value, int | float)
    }


def leaves(tree: Mapping[str, Any], prefix: str = "", separator: str = ".") -> Iterator[tuple[str, Any]]:
    """The values in nested mappings, each with its keys joined."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value
