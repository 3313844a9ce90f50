"""The `optimizer` section."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from regrow.config.section import ChoiceSection, Name, Names, Section

Smoothing = Annotated[float, Field(ge=0, lt=1)]


def _or_function(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, str) and ":" in value else validate(value)


class ParameterGroup(Section):
    """What differs for the parameters that a pattern names."""

    lr_scale: NonNegativeFloat | None = None
    """Multiplies the scheduled rate."""
    weight_decay: NonNegativeFloat | None = None
    """Replaces `optimizer.weight_decay`."""


class OptimizerSection(ChoiceSection):
    """How gradients become updates. Keys mean what they mean in `torch.optim`."""

    own_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "sgd": ("momentum", "nesterov", "dampening"),
        "adam": ("betas", "eps"),
        "adamw": ("betas", "eps"),
        "rmsprop": ("momentum", "alpha", "eps"),
        "lars": ("momentum", "nesterov", "dampening", "eta", "eps"),
        "lamb": ("betas", "eps", "bias_correction"),
    }

    name: Annotated[Literal["sgd", "adam", "adamw", "rmsprop", "lars", "lamb"], WrapValidator(_or_function)] = "sgd"
    """The optimiser, or `my_file.py:make`, where `make(named_parameters, config)` gives torch optimisers."""
    lr: NonNegativeFloat = 1e-3
    """The learning rate, which `schedule` then shapes."""
    momentum: Smoothing = 0.0
    """The momentum of SGD, RMSprop and LARS."""
    nesterov: bool = False
    """Use Nesterov's momentum in SGD and LARS."""
    dampening: Smoothing = 0.0
    """The share of each gradient that is kept out of the momentum of SGD and LARS."""
    betas: tuple[Smoothing, Smoothing] = (0.9, 0.999)
    """How slowly the first and second moments of Adam, AdamW and LAMB change."""
    alpha: Smoothing = 0.99
    """How slowly RMSprop's mean square changes."""
    eps: PositiveFloat = 1e-8
    """Keeps a divisor above zero, in all but SGD."""
    eta: PositiveFloat = 1e-3
    """The trust coefficient of LARS."""
    bias_correction: bool = True
    """Correct LAMB's moments for having started at zero."""
    weight_decay: NonNegativeFloat = 0.0
    """Shrinks weights, but not norm gains or biases."""
    decoupled: bool | None = None
    """Take rate x decay x weight straight off the weight. By default only AdamW does."""
    l2: NonNegativeFloat = 0.0
    """Adds this multiple of each weight to its gradient, beside `weight_decay`."""
    clip_norm: PositiveFloat | None = None
    """Scale the gradients down when their norm over the whole model is above this."""
    groups: dict[Name, ParameterGroup] = Field(default_factory=dict)
    """An `lr_scale` or a `weight_decay` by name pattern. Where several patterns match, the longest decides."""
    freeze: Names = ()
    """Name patterns of parameters that are not trained."""

    @property
    def is_custom(self) -> bool:
        """Whether a user's function makes the optimiser."""
        return ":" in self.name

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.is_custom and (self.groups or self.l2 or self.decoupled is not None):
            raise ValueError("groups, l2 and decoupled are for the built-in optimisers; set these in your function")
        if self.is_custom and not self.lr:
            raise ValueError("your optimiser's rates are scaled by the scheduled rate over lr; give an lr above 0")
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum, such as 0.9, and no dampening")
        if self.dampening and not self.momentum:
            raise ValueError("dampening needs a momentum, such as 0.9")
        if self.name == "adamw" and self.decoupled is False:
            raise ValueError("adamw always decouples its decay; leave `decoupled` out, or choose adam")
        return self
