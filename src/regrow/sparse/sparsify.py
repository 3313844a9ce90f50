"""Making the linear layers and convolutions of a model sparse, and dense again."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.names import matches, matches_any, require_matches
from regrow.base.seeding import generator_at
from regrow.sparse.conversion import (
    bare_matrices,
    can_revert,
    convert,
    has_sparse_form,
    is_transposed,
    keep_inputs_padded,
    module_names,
    obstacles,
    revert,
    weight_of,
)
from regrow.sparse.densities import adapters, frozen_parts, require_distribution, share_density
from regrow.sparse.layer import SparseLayer, fresh_bias, fresh_values
from regrow.sparse.pattern import Grid, draw_positions, require_block, require_density
from regrow.sparse.selection import RunningBest, all_finite, best_positions
from regrow.sparse.zeros import has_many_zeros, looks_pruned

log = logging.getLogger("regrow")

_INITS = ("magnitude", "fresh", "nonzero")


def sparse_layers(model: nn.Module) -> dict[str, SparseLayer]:
    """The model's sparse layers, each once."""
    return {name: module for name, module in model.named_modules() if isinstance(module, SparseLayer)}


def pruned_layers(model: nn.Module) -> list[str]:
    """The names of the dense layers that `sparsify(model, init="nonzero")` converts: their zeros show a pruning."""
    names = module_names(model)
    densities, _ = _choose_densities(model, names, None, "uniform", [], {}, keep_zeros=True)
    return [names[module][0] for module in densities]


def sparsify(
    model: nn.Module,
    density: float | None = None,
    *,
    block: int = 1,
    distribution: str = "uniform",
    init: str = "magnitude",
    exclude: str | Iterable[str] | None = None,
    layers: Mapping[str, float] | None = None,
    seed: int | None = None,
) -> None:
    """Make the model's linear layers and convolutions sparse, in place, before the optimiser or DDP sees them.

    A layer that cannot be sparse stays dense, with a warning that says why. After an error the model is unchanged.

    Args:
        model: Any module. A layer that is already sparse keeps its largest blocks, if it has more than is asked.
        density: The share of weights kept. Without it, only the layers in `layers` become sparse.
        block: Weights are kept in square blocks of this side.
        distribution: `uniform` gives every layer `density`; `erk` gives small layers more and large ones less.
        init: `magnitude` keeps the largest blocks as they are; `fresh` draws new weights at random positions;
            `nonzero` is `magnitude`, and also converts the layers that were pruned before, with or without a density.
        exclude: Name patterns, such as `head` or `*.attention`, of layers that stay dense.
        layers: Densities of their own for the layers that match these patterns. The longest match counts.
        seed: Makes a layer's draws depend on this and its name alone. By default they come from the global generator.
    """
    exclude = [exclude] if isinstance(exclude, str) else list(exclude or ())
    layers = layers or {}
    names = _names_in(model, "sparsify")
    _check_settings(model, names, density, block, distribution, init, exclude, layers)
    densities, reasons = _choose_densities(model, names, density, distribution, exclude, layers, init == "nonzero")

    made, shrunk, emptier = [], [], []
    for module, share in densities.items():
        name = names[module][0]
        if isinstance(module, SparseLayer):
            if (count := module._grid.count(share)) < len(module.positions):
                shrunk.append((module, _largest_values(module, count, block, name)))
            continue
        weight = weight_of(module)
        grid = Grid.of(weight.shape, block)
        generator = None if seed is None else generator_at(seed, "sparsify", name)
        if init == "fresh":
            positions = draw_positions(grid, grid.count(share), generator)
            values = fresh_values(grid, positions, generator, weight.dtype)
        else:
            positions = _largest_blocks(weight, grid, grid.count(share), generator, name)
            values = grid.take(weight, positions)
            if init == "nonzero":
                _require_whole_blocks(grid, positions, values, name)
            elif len(positions) < grid.count(share):
                emptier.append(name)
        bias = fresh_bias(grid, generator, weight.dtype) if weight.is_meta else None
        made.append((module, name, grid, positions, values, bias))
    for parts in made:
        convert(*parts)
    for layer, kept in shrunk:
        layer._shrink(kept)
    keep_inputs_padded(model)

    for reason, dense in reasons.items():
        log.warning("Left dense: %s (%s).", _listed(dense), reason)
    if emptier:
        log.warning("These keep fewer weights than was asked, since all their others are zero: %s.", _listed(emptier))
    if swollen := [name for _, name, grid, _, values, _ in made if values.numel() > grid.shape.numel()]:
        log.warning(
            "In blocks of %d, these store more than if dense: %s. Give a smaller block, or exclude them.",
            block,
            _listed(swollen),
        )
    if not sparse_layers(model) and (init == "nonzero" or min([density or 1, *layers.values()]) < 1):
        log.warning("No layer of the model is sparse: all its linear layers and convolutions, if any, are left dense.")


def densify(model: nn.Module) -> None:
    """Give the model back the dense layers that it had, in place, with zeros for the missing connections.

    Their weights are new parameters, so an optimiser must be made afterwards.
    """
    _names_in(model, "densify")
    layers = sparse_layers(model)
    if odd := [name for name, layer in layers.items() if not can_revert(layer)]:
        raise InputError(
            f"a dense layer would lose the forward or parametrisation of {_listed(odd)}; "
            "replace it yourself, with the weights that its dense_weight() gives"
        )
    for layer in layers.values():
        revert(layer)
    for module in model.modules():
        # An adapter that peft put on a sparse layer took it for `[out, in]`, and would merge into it that way round.
        if (base := module._modules.get("base_layer")) in layers.values() and base is not None and is_transposed(base):
            vars(module)["fan_in_fan_out"] = True


def _listed(names: list[str]) -> str:
    return ", ".join(name or "the model" for name in names)


def _names_in(model: nn.Module, action: str) -> dict[nn.Module, list[str]]:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is of type {type(model).__name__}; give an nn.Module")
    names = module_names(model)
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in names):
        raise InputError(
            f"DDP would not average the gradients of new layers; {action} the model first, and then wrap it"
        )
    return names


def _check_settings(
    model: nn.Module,
    names: Mapping[nn.Module, list[str]],
    density: float | None,
    block: int,
    distribution: str,
    init: str,
    exclude: list[str],
    layers: Mapping[str, float],
) -> None:
    if density is not None:
        require_density(density)
    elif not layers and init != "nonzero" and not any(isinstance(module, SparseLayer) for module in names):
        raise InputError(
            "nothing would be sparse; give a density, such as 0.1 for 90% sparse, or densities in `layers`"
        )
    if odd := [type(pattern).__name__ for pattern in (*exclude, *layers) if not isinstance(pattern, str)]:
        raise InputError(f"exclude or layers holds a {odd[0]}; give names, as model.named_modules() lists them")
    for pattern, own in layers.items():
        require_density(own, f"layers[{pattern!r}]")
    require_block(block)
    require_distribution(distribution)
    if init not in _INITS:
        raise InputError(f"init is {init!r}; choose from {', '.join(_INITS)}")
    modules = [name for aliases in names.values() for name in aliases if name]
    require_matches(exclude, [*modules, *bare_matrices(model)], "exclude")
    eligible = [module for module in names if has_sparse_form(module) or isinstance(module, SparseLayer)]
    require_matches(layers, [name for module in eligible for name in names[module]], "layers")


def _choose_densities(
    model: nn.Module,
    names: Mapping[nn.Module, list[str]],
    density: float | None,
    distribution: str,
    exclude: list[str],
    layers: Mapping[str, float],
    keep_zeros: bool,
) -> tuple[dict[nn.Module, float], dict[str, list[str]]]:
    """The most that each sparse layer is to keep, and by reason the names of what stays dense unasked."""
    blocked, whole, frozen = obstacles(model), adapters(model), frozen_parts(model)
    densities: dict[nn.Module, float] = {}
    sharing: dict[str, nn.Module] = {}
    reasons = defaultdict(list)
    for module, aliases in names.items():
        is_layer = has_sparse_form(module) or isinstance(module, SparseLayer) or module in blocked
        if not is_layer or module in whole or any(matches_any(name, exclude) for name in aliases):
            continue
        patterns = [pattern for pattern in layers if any(matches(name, pattern) for name in aliases)]
        own = layers[max(patterns, key=len)] if patterns else None
        pruned = keep_zeros and _was_pruned(module)
        if (own or density) in (None, 1) and not pruned:
            continue
        if module in frozen and not own:
            if not isinstance(module, SparseLayer):
                reasons["frozen while other layers train; to prune it, name it in `layers`"].append(aliases[0])
        elif module in blocked:
            reasons[blocked[module]].append(aliases[0])
        else:
            if own or pruned:
                densities[module] = own or 1
            if not own and density not in (None, 1):
                sharing[aliases[0]] = module

    shapes = {name: _shape(module) for name, module in sharing.items()}
    for name, share in share_density(shapes, density or 1, distribution).items():
        if share < 1:
            densities[sharing[name]] = share
        elif sharing[name] not in densities and not isinstance(sharing[name], SparseLayer):
            reasons["erk gives so small a layer all its weights"].append(name)
    for name, module in bare_matrices(model).items():
        wanted = density not in (None, 1) or (keep_zeros and looks_pruned(model.get_parameter(name).detach()))
        if wanted and module not in whole and not matches_any(name, exclude):
            reasons["a bare parameter, not the weight of a linear layer or convolution"].append(name)
    return densities, reasons


def _shape(module: nn.Module) -> torch.Size:
    return module._grid.shape if isinstance(module, SparseLayer) else weight_of(module).shape


def _was_pruned(module: nn.Module) -> bool:
    """A parametrised weight is not looked at, since computing it may change the layer's state."""
    weight = module._parameters.get("weight", vars(module).get("weight"))
    if type(weight) not in (Tensor, nn.Parameter) or not (has_sparse_form(module) or hasattr(module, "kernel_size")):
        return False
    return weight_of(module).is_floating_point() and looks_pruned(weight_of(module))


def _largest_blocks(weight: Tensor, grid: Grid, count: int, generator: torch.Generator | None, name: str) -> Tensor:
    """At most `count` positions. A block of zeros was pruned before, and does not become a connection again."""
    _require_magnitudes(weight, name)
    best, nonzero = RunningBest(count), 0
    for band in grid.tiles():
        sizes = _magnitudes(grid.as_blocks(weight[band.start * grid.block : band.stop * grid.block]))
        best.offer(band.start * grid.columns, sizes)
        nonzero += int(sizes.count_nonzero())
    # In a layer that starts at zero all blocks tie, and the first ones would serve only its first outputs.
    positions = best_positions(best.held, min(count, nonzero)) if nonzero else draw_positions(grid, count, generator)
    return positions.to(weight.device, grid.index_dtype)


def _largest_values(layer: SparseLayer, count: int, block: int, name: str) -> Tensor:
    """The indices into `values` of a sparse layer's `count` largest blocks."""
    if block not in (1, layer.block):
        raise InputError(
            f"layer {name!r} has blocks of {layer.block}, and keeps them; leave out block={block}, "
            "or call regrow.densify(model) first"
        )
    values = layer._grid.clip(layer.values.detach(), layer.positions)
    _require_magnitudes(values, name)
    best = RunningBest(count)
    best.offer(0, _magnitudes(values))
    return best_positions(best.held, count).to(values.device)


def _magnitudes(blocks: Tensor) -> Tensor:
    return blocks.abs().sum((-2, -1), dtype=torch.promote_types(blocks.dtype, torch.float32))


def _require_magnitudes(weight: Tensor, name: str) -> None:
    if weight.is_meta or not all_finite(weight):
        fault = "is on the meta device" if weight.is_meta else "has weights that are not finite"
        raise InputError(f"layer {name!r} {fault}, so none are the largest; load its weights, or give init='fresh'")


def _require_whole_blocks(grid: Grid, positions: Tensor, values: Tensor, name: str) -> None:
    if grid.block > 1 and values.any() and has_many_zeros(values[grid.inside(positions)]):
        raise InputError(
            f"the zeros of layer {name!r} do not lie in whole blocks of {grid.block}, so they would fill in; "
            "give a smaller block"
        )
