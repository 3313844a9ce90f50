"""Sharing one density out among layers."""

import math
from collections.abc import Mapping, Sequence

from torch import nn

from regrow.base.errors import InputError
from regrow.base.names import suggest

_DISTRIBUTIONS = ("uniform", "erk")


def require_distribution(distribution: str) -> None:
    if distribution not in _DISTRIBUTIONS:
        raise InputError(f"distribution is {distribution!r}; {suggest(str(distribution).lower(), _DISTRIBUTIONS)}")


def share_density(shapes: Mapping[str, Sequence[int]], density: float, distribution: str) -> dict[str, float]:
    """A density for each of these weights, such that together they keep `density` of their entries.

    Under `erk` a weight keeps entries in proportion to the sum of its dimensions. One that would keep more than it has
    is dense, and the others share what is left.
    """
    if distribution == "uniform" or density == 1:
        return dict.fromkeys(shapes, density)
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    budget = density * sum(sizes.values())
    sparse = {name: sum(shape) for name, shape in shapes.items()}
    while sparse:
        rate = budget / sum(sparse.values())
        full = [name for name, share in sparse.items() if rate * share >= sizes[name]]
        if not full:
            break
        for name in full:
            budget -= sizes[name]
            del sparse[name]
    return {name: rate * sparse[name] / sizes[name] if name in sparse else 1.0 for name in shapes}


def adapters(model: nn.Module) -> set[nn.Module]:
    """The modules in peft's adapters."""
    found: set[nn.Module] = set()
    for module in model.modules():
        for name, child in module.named_children():
            if name in getattr(type(module), "adapter_layer_names", ()) or (
                name == "prompt_encoder" and hasattr(module, "peft_config")
            ):
                found.update(child.modules())
    return found


def frozen_parts(model: nn.Module) -> set[nn.Module]:
    """The modules that are frozen while others train, except the base under adapters, which is the model itself."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return set()
    adapted = [module for module in model.modules() if "peft_config" in vars(module) or "base_layer" in module._modules]
    bases = {part for module in adapted for part in module.modules()}
    return {module for module in model.modules() if not any(p.requires_grad for p in module.parameters())} - bases
