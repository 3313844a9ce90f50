"""Which layers of a model become sparse, and how dense each is to be."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from regrow.base.deferred import value_of
from regrow.base.names import matches, matches_any
from regrow.sparse.conversion import bare_matrices, has_sparse_form, module_names, obstacles, shape_of, weight_of
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pattern import BlockSize, Grid
from regrow.sparse.pruning.schedule import Target
from regrow.sparse.zeros import KEEPING_ZEROS, LEAST_ZEROS, looks_pruned, scattered_zeros

DISTRIBUTIONS = ("uniform", "erk", "global")
_CLEARLY_PRUNED = 0.2  # the share of scattered zeros in one layer that shows a model to be pruned


def choose_densities(
    model: nn.Module,
    density: float | None,
    distribution: str,
    exclude: list[str],
    layers: Mapping[str, float],
    init: str,
) -> tuple[dict[nn.Module, float], dict[str, list[str]]]:
    """The most that each sparse layer is to keep, and by reason the names of what stays dense unasked."""
    blocked, whole, frozen = obstacles(model), _adapters(model), _frozen_parts(model)
    pruned = _pruned_modules(model, init)
    densities: dict[nn.Module, float] = {}
    sharing: dict[str, nn.Module] = {}
    reasons = defaultdict(list)
    for module, aliases in module_names(model).items():
        is_layer = has_sparse_form(module) or isinstance(module, SparseLayer) or module in blocked
        if not is_layer or module in whole or any(matches_any(name, exclude) for name in aliases):
            continue
        patterns = [pattern for pattern in layers if any(matches(name, pattern) for name in aliases)]
        own = layers[max(patterns, key=len)] if patterns else None
        if (own or density) in (None, 1) and module not in pruned:
            continue
        if module in frozen and not own:
            if not isinstance(module, SparseLayer):
                reasons["frozen while other layers train; to prune it, name it in `layers`"].append(aliases[0])
        elif module in blocked:
            reasons[blocked[module]].append(aliases[0])
        else:
            if own or module in pruned:
                densities[module] = own or 1
            if not own and density not in (None, 1):
                sharing[aliases[0]] = module

    shapes = {name: shape_of(module) for name, module in sharing.items()}
    for name, share in share_density(shapes, density or 1, distribution).items():
        if share < 1:
            densities[sharing[name]] = share
        elif sharing[name] not in densities and not isinstance(sharing[name], SparseLayer):
            reasons["erk gives so small a layer all its weights"].append(name)
    for name, module in bare_matrices(model).items():
        wanted = density not in (None, 1) or (
            init in KEEPING_ZEROS and looks_pruned(value_of(model.get_parameter(name)))
        )
        if wanted and module not in whole and not matches_any(name, exclude):
            reasons["a bare parameter, not the weight of a linear layer or convolution"].append(name)
    return densities, reasons


def choose_targets(
    model: nn.Module,
    density: float | None,
    start_density: float | None,
    block: BlockSize,
    distribution: str,
    exclude: list[str],
    layers: Mapping[str, float],
) -> dict[str, Target]:
    """The layers that pruning cuts, by name. The answer is the same before and after they become sparse."""
    final = start = choose_densities(model, density, distribution, exclude, layers, "magnitude")[0]
    if start_density is not None:
        own = {pattern: max(share, start_density) for pattern, share in layers.items()}
        start = choose_densities(model, start_density, distribution, exclude, own, "magnitude")[0]
    return {
        aliases[0]: Target(
            module._grid if isinstance(module, SparseLayer) else Grid.of(shape_of(module), block),
            start.get(module, 1.0),
            final[module],
            pooled=distribution == "global" and not any(matches_any(name, layers) for name in aliases),
        )
        for module, aliases in module_names(model).items()
        if module in final
    }


def share_density(shapes: Mapping[str, Sequence[int]], density: float, distribution: str) -> dict[str, float]:
    """A density for each of these weights, such that together they keep `density` of their entries.

    Under `erk` a weight keeps entries in proportion to the sum of its dimensions. One that would keep more than it has
    is dense, and the others share what is left.
    """
    if distribution != "erk" or density == 1:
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


def _pruned_modules(model: nn.Module, init: str) -> set[nn.Module]:
    """A parametrised weight is not looked at, since computing it may change the layer's state."""
    found = set()
    for module in model.modules() if init in KEEPING_ZEROS else ():
        weight: Any = module._parameters.get("weight", vars(module).get("weight"))
        is_layer = type(weight) in (Tensor, nn.Parameter) and (
            has_sparse_form(module) or hasattr(module, "kernel_size")
        )
        if is_layer and weight.is_floating_point() and looks_pruned(weight_of(module)):
            found.add(module)
    if init != "pruned":
        return found
    shares = {module: scattered_zeros(weight_of(module)) for module in found}
    clear = max(shares.values(), default=0) >= _CLEARLY_PRUNED
    return {module for module in found if clear and shares[module] >= LEAST_ZEROS}


def _adapters(model: nn.Module) -> set[nn.Module]:
    """The modules in peft's adapters. They are told by their attributes, since importing peft takes seconds."""
    found: set[nn.Module] = set()
    for module in model.modules():
        for name, child in module.named_children():
            if name in getattr(type(module), "adapter_layer_names", ()) or (
                name == "prompt_encoder" and hasattr(module, "peft_config")
            ):
                found.update(child.modules())
    return found


def _frozen_parts(model: nn.Module) -> set[nn.Module]:
    """The modules that are frozen while others train, except the base under adapters, which is the model itself."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return set()
    adapted = [module for module in model.modules() if "peft_config" in vars(module) or "base_layer" in module._modules]
    bases = {part for module in adapted for part in module.modules()}
    return {module for module in model.modules() if not any(p.requires_grad for p in module.parameters())} - bases
