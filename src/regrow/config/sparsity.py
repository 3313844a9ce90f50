"""The `sparsity` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from regrow.base.names import suggest
from regrow.config.lengths import Interval, Length
from regrow.config.section import Name, Names, Section

_METHODS = ("rigl", "set", "random", "static")
_SIDES = ("1", "4", "8", "16", "32", "64")


def _check_density(value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError("give a fraction, such as 0.1 for 90% sparse")
    return value


def _check_method(value: Any) -> Any:
    if not isinstance(value, str) or ":" in value:
        return value
    if value.lower() not in _METHODS:
        raise ValueError(f"it is neither a built-in method nor my_file.py:name; {suggest(value.lower(), _METHODS)}")
    return value.lower()


def _check_block(value: Any) -> int | tuple[int, int]:
    """Takes `4x1` and `4,1` too, as a flag gives them."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match re.sub("[xX,]", " ", text).split():
        case ["4", "1"]:
            return 4, 1
        case [side] | [side, _] as sides if side in _SIDES and side == sides[-1]:
            return int(side)
    raise ValueError(f"give {', '.join(_SIDES)}, or [4, 1] for 4 outputs x 1 input")


Density = Annotated[float, AfterValidator(_check_density)]


class SparsitySection(Section):
    """Which layers are sparse, and how their connections move."""

    density: Density | None = None
    """The share of weights kept. Without it, only the layers in `layers` and those already sparse are sparse."""
    start_density: Density | None = None
    """Prune gradually: start at this density, which may be 1, and fall to `density` on a cubic curve."""
    prune_until: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the run at which gradual pruning reaches `density`."""
    block: Annotated[int | tuple[int, int], BeforeValidator(_check_block)] = 1
    """Weights are kept in square blocks of side 1, 4, 8, 16, 32 or 64, or with `[4, 1]` in 4 outputs x 1 input."""
    distribution: Literal["uniform", "erk", "global"] = "uniform"
    """How `density` is shared out: the same for every layer, more for the small ones, or by one threshold over all."""
    layers: dict[Name, Density] = Field(default_factory=dict)
    """Densities of their own for the layers whose names match these patterns."""
    exclude: Names = ()
    """Name patterns of layers that stay dense."""
    init: Literal["fresh", "magnitude", "nonzero", "wanda", "sparsegpt"] | None = None
    """Draw new weights, or keep the largest, the non-zeros, or the best on sample inputs. Untrained models draw."""
    calibration: PositiveInt = 128
    """How many training samples `wanda` and `sparsegpt` look at."""
    method: Annotated[str, BeforeValidator(_check_method)] = "rigl"
    """`rigl`, `set` (or `random`), `static`, or a `regrow.Rule` as `my_file.py:name`."""
    every: Interval = 100
    """The time between regrowths, and between cuts: steps, epochs or a share of the run."""
    ratio: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The share of a layer's blocks that moves when the schedule is at its peak."""
    until: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the run after which the pattern stays fixed."""
    delay: Length = 0
    """The time before the first regrowth."""
    phase: float = 0.0
    """Where the schedule's cosine starts, in radians."""
    period: PositiveFloat = 0.5
    """How many periods of the cosine the schedule runs through."""
    pooling: Literal["sum", "avg", "max"] = "sum"
    """How the gradients in a block make its growth score."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.start_density is not None and self.density is None and not self.layers:
            raise ValueError("sparsity.start_density needs sparsity.density, at which the pruning ends")
        if self.start_density is not None and self.start_density < (self.density or 0):
            raise ValueError("sparsity.start_density is below sparsity.density, but pruning only removes weights")
        return self
