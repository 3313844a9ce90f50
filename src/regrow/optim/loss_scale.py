"""The factor that lifts small gradients into the range of fp16, and the count of updates skipped for overflow."""

import math
from collections.abc import Callable, Mapping

from regrow.base.rounding import ceil
from regrow.config.lengths import Timeline
from regrow.config.precision import PrecisionSection
from regrow.optim.schedules import table_lookup

# A dynamic scale is a power of two, so that scaling and unscaling are exact, and is never below 1.
_FIRST_EXPONENT = 16
_LARGEST_EXPONENT = 24


class LossScale:
    """A fixed, tabled, ramped or dynamic loss scale. Every process must tell it of the same overflows."""

    def __init__(self, section: PrecisionSection, timeline: Timeline) -> None:
        self.tolerates_overflow = section.fp16 or section.loss_scale not in (None, 1) or (section.ramp_to or 1) != 1
        self.skips_in_a_row = 0
        self._planned = None if section.dynamic else _planned_scale(section, timeline)
        self._growth_interval = timeline.steps(section.growth_interval)
        self._max_skips = section.max_skips
        self._exponent = _FIRST_EXPONENT
        self._clean_steps = 0

    def at(self, step: int) -> float:
        """The scale of this 0-based step. A dynamic one holds until the next `update`."""
        return self._planned(step) if self._planned else 2.0**self._exponent

    def update(self, overflowed: bool) -> None:
        """Record the outcome of a step."""
        self.skips_in_a_row = self.skips_in_a_row + 1 if overflowed else 0
        if self._planned:
            return
        if overflowed:
            self._exponent, self._clean_steps = max(self._exponent - self._halvings(), 0), 0
            return
        self._clean_steps += 1
        if self._clean_steps >= self._growth_interval:
            self._exponent, self._clean_steps = min(self._exponent + 1, _LARGEST_EXPONENT), 0

    def state_dict(self) -> dict[str, int]:
        return {"exponent": self._exponent, "clean_steps": self._clean_steps, "skips_in_a_row": self.skips_in_a_row}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._exponent, self._clean_steps = state["exponent"], state["clean_steps"]
        self.skips_in_a_row = state["skips_in_a_row"]

    def _halvings(self) -> int:
        """One, unless overflows repeat and it takes more to have tried a scale of 1 before `max_skips` ends the run."""
        tries_left = self._max_skips - self.skips_in_a_row
        if self.skips_in_a_row == 1 and tries_left > 1:
            return 1
        return math.ceil(self._exponent / max(tries_left, 1))


def _planned_scale(section: PrecisionSection, timeline: Timeline) -> Callable[[int], float]:
    if isinstance(section.loss_scale, Mapping):
        return table_lookup(section.loss_scale, timeline, before=1.0)
    first = float(section.loss_scale or 1)
    last = section.ramp_to or first
    scales = ceil(math.log2(last / first)) + 1
    length = min(timeline.steps(section.ramp_over or "100%"), timeline.total_steps)
    # The last step is set apart so that a ramp with fewer steps than scales still arrives.
    return lambda step: last if step >= length - 1 else min(first * 2 ** (step * scales // length), last)
