"""What the trackers are told of one step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from regrow.runs.scores import leaves
from regrow.runs.trackers.histogram import Histogram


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
