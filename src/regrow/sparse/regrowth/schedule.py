"""When connections move, and how many."""

import math
from dataclasses import dataclass

from regrow.base.errors import InputError
from regrow.base.rounding import ceil
from regrow.sparse.pattern import is_number, is_whole


@dataclass(frozen=True)
class RegrowthSchedule:
    """A cosine over the steps from `delay` to `until * total_steps`. Every `t` here counts completed steps."""

    total_steps: int
    every: int = 100
    ratio: float = 0.3
    until: float = 1.0
    delay: int = 0
    phase: float = 0.0
    period: float = 0.5

    def __post_init__(self) -> None:
        demands = {
            "total_steps": (is_whole(self.total_steps), "the run's optimiser steps, as a whole number above 0"),
            "every": (is_whole(self.every), "a whole number of steps above 0"),
            "ratio": (is_number(self.ratio) and 0 <= self.ratio <= 1, "the share of blocks that moves, such as 0.3"),
            "until": (is_number(self.until) and 0 < self.until <= 1, "a share of the run, such as 0.75"),
            "delay": (is_whole(self.delay, least=0), "a whole number of steps"),
            "phase": (is_number(self.phase), "an angle in radians"),
            "period": (is_number(self.period) and self.period > 0, "a number of periods above 0, such as 0.5"),
        }
        for name, (met, hint) in demands.items():
            if not met:
                raise InputError(f"{name} is {getattr(self, name)!r}; give {hint}")

    def factor(self, t: int) -> float:
        """The share of the peak, from 0 to 1."""
        end = self.until * self.total_steps
        if not self.delay <= t < ceil(end):
            return 0.0
        return (1 + math.cos(self.phase + 2 * math.pi * self.period * (t - self.delay) / (end - self.delay))) / 2

    def count(self, t: int, active: int, inactive: int) -> int:
        """How many blocks a regrowth moves in a layer."""
        return min(ceil(ceil(self.ratio * active) * self.factor(t)), inactive)

    def due(self, t: int) -> bool:
        return t > 0 and t % self.every == 0 and self.ratio > 0 and self.factor(t) > 0

    @property
    def last_step(self) -> int:
        """The last `t` that moves weights, or 0."""
        last = ceil(self.until * self.total_steps) // self.every * self.every
        return next(filter(self.due, range(last, 0, -self.every)), 0)
