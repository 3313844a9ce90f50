"""The `schedule` section."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from regrow.config.lengths import Interval, Length
from regrow.config.section import ChoiceSection, OneOrMore

_NEEDED = {
    "step": ("milestones", '[30000, 60000] or ["30 epochs", "60 epochs"]'),
    "exponential": ("gamma", "0.95"),
    "table": ("table", '{0: 0.1, "30 epochs": 0.01}'),
}


class ScheduleSection(ChoiceSection):
    """How the learning rate changes. Lengths are steps (500), epochs ("2 epochs") or a share of the run ("10%")."""

    own_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "constant": (),
        "cosine": ("duration", "end", "staircase"),
        "polynomial": ("duration", "end", "power", "staircase"),
        "step": ("gamma", "milestones", "staircase"),
        "exponential": ("gamma", "staircase"),
        "table": ("table", "staircase"),
        "linear": ("end", "interval", "staircase"),
    }

    name: Literal["constant", "cosine", "polynomial", "step", "exponential", "table", "linear"] = "constant"
    """The shape of the schedule."""
    warmup: Length = 0
    """How long the rate takes to rise from near zero."""
    warmup_mode: Literal["shift", "mask"] = "shift"
    """`shift` starts the decay when the warm-up ends; `mask` lets it run underneath."""
    duration: Interval | None = None
    """How long `cosine` and `polynomial` take to reach `end`. By default until the run ends."""
    end: NonNegativeFloat = 0.0
    """The last rate of `cosine`, `polynomial` and `linear`."""
    power: PositiveFloat = 1.0
    """The exponent of `polynomial`."""
    gamma: Annotated[float, Field(gt=0, le=1)] | None = None
    """The factor at each milestone of `step` (by default 0.1), or over each epoch of `exponential`."""
    milestones: Annotated[tuple[Length, ...], OneOrMore] = ()
    """When `step` multiplies the rate by `gamma`."""
    table: dict[Length, NonNegativeFloat] = Field(default_factory=dict)
    """The rate of `table` from each of these times on. Before the first it is `optimizer.lr`."""
    interval: Interval = 1
    """How long `linear` holds each of its evenly spaced rates."""
    staircase: Interval | None = None
    """Hold each value of the decay for this long."""
    per_sample: bool = False
    """The rates are for one sample: multiply them by `batch.size`."""

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if self.name in _NEEDED:
            key, example = _NEEDED[self.name]
            if not getattr(self, key):
                raise ValueError(f"the {self.name} schedule needs schedule.{key}, such as {example}")
        return self
