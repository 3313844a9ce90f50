"""The `precision` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from regrow.config.lengths import Interval, Length
from regrow.config.section import Section

_ALIASES = {"32.32": "fp32", "16.32": "fp16-mixed", "16.16": "fp16"}
_GROWTH_INTERVAL = 2000


def _resolve_alias(value: Any) -> Any:
    """YAML reads 16.16 as a number."""
    return _ALIASES.get(str(value), str(value).lower())


def _check_second_moment(value: Any) -> Any:
    if value == "fp16":
        raise ValueError("squared gradients underflow in fp16; give bf16, which is as small")
    return value


def _check_loss_scale(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """One message, in place of one for each form that a scale may take."""
    try:
        return None if isinstance(value, Mapping) and not value else validate(value)
    except ValidationError:
        raise ValueError('give a number above zero, dynamic, or a table such as {0: 16, "5 epochs": 128}') from None


Mode = Annotated[Literal["fp32", "bf16-mixed", "fp16-mixed", "bf16", "fp16"], BeforeValidator(_resolve_alias)]
Scale = Annotated[PositiveFloat | Literal["dynamic"] | dict[Length, PositiveFloat], WrapValidator(_check_loss_scale)]


class PrecisionSection(Section):
    """The number formats of weights, arithmetic and optimiser state, and the loss scale."""

    mode: Mode = "fp32"
    """The `-mixed` modes compute in 16 bits and keep fp32 weights; `bf16` and `fp16` keep 16-bit weights."""
    stochastic_rounding: bool = True
    """Round 16-bit weights up or down at random, so that small updates add up. Off, they round to nearest."""
    first_moment: Literal["fp32", "bf16", "fp16"] = "fp32"
    """How the optimiser stores its momentum or mean gradient."""
    second_moment: Annotated[Literal["fp32", "bf16"], BeforeValidator(_check_second_moment)] = "fp32"
    """How the optimiser stores its mean squared gradient."""
    tf32: bool = False
    """On a GPU, let fp32 products and convolutions round their inputs to 10 bits, and so use the tensor cores."""
    reduced_accumulation: bool = False
    """On a GPU, let dense 16-bit products add their partial sums in 16 bits."""
    loss_scale: Scale | None = None
    """A number, `dynamic`, or a table of scales by time. By default `dynamic` in the fp16 modes, and otherwise 1."""
    ramp_to: PositiveFloat | None = None
    """Double the loss scale at equal intervals, from the number in `loss_scale` up to this."""
    ramp_over: Interval | None = None
    """The time that the ramp's scales share equally. By default the whole run."""
    growth_interval: Interval = _GROWTH_INTERVAL
    """How long a dynamic scale must go without an overflow before it doubles."""
    max_skips: PositiveInt = 30
    """The run stops after this many updates in a row are skipped for overflow."""

    @property
    def fp16(self) -> bool:
        """Whether activations and their gradients have the narrow range of fp16."""
        return self.mode in ("fp16", "fp16-mixed")

    @property
    def dynamic(self) -> bool:
        return self.loss_scale == "dynamic" or (self.loss_scale is None and self.fp16)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.ramp_to is not None and not (isinstance(self.loss_scale, float) and self.loss_scale <= self.ramp_to):
            raise ValueError(f"a ramp starts from loss_scale; give it a number no larger than {self.ramp_to:g}")
        if self.ramp_over is not None and self.ramp_to is None:
            raise ValueError("ramp_over needs ramp_to, the scale that the ramp ends on")
        if self.growth_interval != _GROWTH_INTERVAL and not self.dynamic:
            raise ValueError("only a dynamic scale uses growth_interval; leave it out, or give loss_scale: dynamic")
        return self
