"""Which parameters are trained, and at what rate and decay."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.names import matches, matches_any, require_matches
from regrow.config.optimizer import OptimizerSection

_NORM_CLASS = re.compile(r"Norm(\dd)?$")


class ParameterSettings(NamedTuple):
    """What the optimiser does differently for one parameter."""

    lr_scale: float
    weight_decay: float
    l2: float
    trusted: bool
    """Whether LARS and LAMB scale its update by a trust ratio."""


def parameter_settings(model: nn.Module, section: OptimizerSection) -> dict[str, ParameterSettings]:
    """The settings of each trainable parameter of the whole model, after freezing those that `section.freeze` names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    require_matches(section.freeze, parameters, "optimizer.freeze")
    require_matches(section.groups, parameters, "optimizer.groups")

    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in parameters.items():
        aliases.setdefault(parameter, []).append(name)
        if matches_any(name, section.freeze):
            parameter.requires_grad_(False)

    weights = {name for name in parameters if _is_weight(model, name)}
    scales = {pattern: group.lr_scale for pattern, group in section.groups.items() if group.lr_scale is not None}
    decays = {
        pattern: group.weight_decay for pattern, group in section.groups.items() if group.weight_decay is not None
    }
    # `head` is not meant for the head's bias, but a pattern that names only gains and biases can mean nothing else.
    gain_decays = {
        pattern: decay for pattern, decay in decays.items() if not any(matches(name, pattern) for name in weights)
    }

    def settings(names: list[str]) -> ParameterSettings:
        lr_scale = _longest_match(scales, names, 1.0)
        if weights.isdisjoint(names):
            return ParameterSettings(lr_scale, _longest_match(gain_decays, names, 0.0), l2=0.0, trusted=False)
        decay = _longest_match(decays, names, section.weight_decay)
        return ParameterSettings(lr_scale, decay, section.l2, trusted=True)

    trained = {names[0]: settings(names) for parameter, names in aliases.items() if parameter.requires_grad}
    if not trained:
        cause = "optimizer.freeze leaves" if section.freeze else "the model has"
        raise InputError(f"{cause} no parameter to train; at least one must require a gradient")
    return trained


def _longest_match(values: Mapping[str, float], names: Iterable[str], default: float) -> float:
    """Length decides and not order, because a stored or merged config need not keep the order of its keys."""
    found = [pattern for name in names for pattern in values if matches(name, pattern)]
    return values[max(found, key=lambda pattern: (len(pattern), pattern))] if found else default


def _is_weight(model: nn.Module, name: str) -> bool:
    """Whether a parameter mixes features, as a matrix or a kernel does, and is not a gain or a bias."""
    path, _, attribute = name.rpartition(".")
    module, shape = model.get_submodule(path), model.get_parameter(name).shape
    if len(shape) < 2 or attribute == "bias":
        return False
    sparse = attribute == "values" and hasattr(module, "positions")
    if sparse or isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
        return True
    if any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__):
        return False
    # A gain is often shaped to broadcast, such as [1, channels, 1, 1].
    return len(shape) == 2 or sum(size > 1 for size in shape) > 1
