"""Lengths of time in a run: `500` steps, `"0.5 epochs"`, `"10%"` of the run or, for checkpoints, `"10 min"`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from regrow.base.rounding import ceil

_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_AMOUNT_AND_UNIT = re.compile(r"\s*(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(%|[a-z]+?)?s?\s*", re.IGNORECASE)


def _parse(length: object) -> tuple[float, str]:
    """The amount and its unit. A bare whole number counts steps, and a fraction up to 1.0 is a share of the run."""
    found = _AMOUNT_AND_UNIT.fullmatch(str(length))
    if not found or math.isinf(float(found[1])):
        return 0, "unknown"
    amount, unit = float(found[1]), (found[2] or "").lower()
    if not unit and (0 < amount < 1 or (amount == 1 and "." in found[1])):
        return amount * 100, "%"
    if unit in ("", "step"):
        return amount, "step" if amount.is_integer() else "unknown"
    return amount, unit


def _check_length(value: Any) -> Any:
    amount, unit = _parse(value)
    if unit not in ("step", "epoch", "%"):
        raise ValueError('give steps (500), epochs ("0.5 epochs") or a share of the run ("10%")')
    return int(amount) if unit == "step" else f"{amount:.12g}{'%' if unit == '%' else ' epochs'}"


def _check_interval(value: Any) -> Any:
    length = _check_length(value)
    if _parse(length)[0] == 0:
        raise ValueError("give an interval above zero")
    return length


def _check_interval_or_time(value: Any) -> Any:
    if to_seconds(value):
        return value
    try:
        return _check_interval(value)
    except ValueError as error:
        raise ValueError(f'{error}, or a time ("10 min")') from None


Length = Annotated[int | str, BeforeValidator(_check_length)]
Interval = Annotated[int | str, BeforeValidator(_check_interval)]
IntervalOrTime = Annotated[int | str, BeforeValidator(_check_interval_or_time)]


def to_seconds(interval: int | str) -> float | None:
    """The seconds in an interval of clock time, and None for any other."""
    amount, unit = _parse(interval)
    return amount * _SECONDS[unit] if unit in _SECONDS else None


@dataclass(frozen=True)
class Timeline:
    """What it takes to turn a length into steps."""

    total_steps: int
    steps_per_epoch: int

    def steps(self, length: int | str) -> int:
        """The length in steps, rounded up."""
        return ceil(self._exact(length))

    def is_due(self, step: int, every: int | str | None, start: int | str | None = None) -> bool:
        """Whether completing `step` passes `start`, or a whole number of intervals after it.

        Only the moments are rounded up and never the interval, so every second half epoch is the end of an epoch.
        """
        first = self._exact(start or 0)
        if every is None or step < ceil(first):
            return start is not None and step == ceil(first)
        interval = self._exact(every)
        nearest = round((step - first) / interval)
        return any(ceil(first + count * interval) == step for count in (nearest - 1, nearest) if count >= 0)

    def _exact(self, length: int | str) -> float:
        amount, unit = _parse(length)
        return amount * {"step": 1, "epoch": self.steps_per_epoch, "%": self.total_steps / 100}[unit]
