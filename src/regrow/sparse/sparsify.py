"""Making the linear layers and convolutions of a model sparse."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.names import matches, matches_any, require_matches
from regrow.base.seeding import generator_at
from regrow.base.wording import listed
from regrow.sparse.conversion import convert, has_sparse_form, keep_inputs_padded, module_names, obstacles, weight_of
from regrow.sparse.densities import require_distribution, share_density
from regrow.sparse.layer import SparseLayer, fresh_bias, fresh_values
from regrow.sparse.pattern import Grid, draw_positions, require_block, require_density
from regrow.sparse.selection import RunningBest, all_finite, best_positions

log = logging.getLogger("regrow")


def sparse_layers(model: nn.Module) -> dict[str, SparseLayer]:
    """The model's sparse layers, each once."""
    return {name: module for name, module in model.named_modules() if isinstance(module, SparseLayer)}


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
        model: Any module. Its layers that are already sparse stay as they are.
        density: The share of weights kept. Without it, only the layers in `layers` become sparse.
        block: Weights are kept in square blocks of this side.
        distribution: `uniform` gives every layer `density`; `erk` gives small layers more and large ones less.
        init: `magnitude` keeps the largest blocks as they are; `fresh` draws new weights at random positions.
        exclude: Name patterns, such as `head` or `*.attention`, of layers that stay dense.
        layers: Densities of their own for the layers that match these patterns. The longest match counts.
        seed: Makes a layer's draws depend on this and its name alone. By default they come from the global generator.
    """
    exclude = [exclude] if isinstance(exclude, str) else list(exclude or ())
    layers = layers or {}
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is of type {type(model).__name__}; give an nn.Module")
    names = module_names(model)
    _check_settings(names, density, block, distribution, init, exclude, layers)
    densities, reasons = _choose_densities(model, names, density, distribution, exclude, layers)

    made = []
    for module, share in densities.items():
        name, weight = names[module][0], weight_of(module)
        grid = Grid.of(weight.shape, block)
        generator = None if seed is None else generator_at(seed, "sparsify", name)
        if init == "fresh":
            positions = draw_positions(grid, grid.count(share), generator)
            values = fresh_values(grid, positions, generator, weight.dtype)
        else:
            positions = _largest_blocks(weight, grid, grid.count(share), name)
            values = grid.take(weight, positions)
        bias = fresh_bias(grid, generator, weight.dtype) if weight.is_meta else None
        made.append((module, grid, positions, values, bias))
    for parts in made:
        convert(*parts)
    keep_inputs_padded(model)

    for reason, dense in reasons.items():
        log.warning("Left dense: %s (%s).", _listed(dense), reason)
    if swollen := [names[module][0] for module, grid, _, values, _ in made if values.numel() > grid.shape.numel()]:
        log.warning(
            "In blocks of %d, these store more than if dense: %s. Give a smaller block, or exclude them.",
            block,
            _listed(swollen),
        )
    if not sparse_layers(model) and min([density or 1, *layers.values()]) < 1:
        log.warning("No layer of the model is sparse: all its linear layers and convolutions, if any, are left dense.")


def _listed(names: list[str]) -> str:
    return listed([name or "the model" for name in names])


def _check_settings(
    names: Mapping[nn.Module, list[str]],
    density: float | None,
    block: int,
    distribution: str,
    init: str,
    exclude: list[str],
    layers: Mapping[str, float],
) -> None:
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in names):
        raise InputError(
            "DDP would not average the gradients of new layers; sparsify the model first, and then wrap it"
        )
    if density is not None:
        require_density(density)
    elif not layers and not any(isinstance(module, SparseLayer) for module in names):
        raise InputError(
            "nothing would be sparse; give a density, such as 0.1 for 90% sparse, or densities in `layers`"
        )
    if odd := [type(pattern).__name__ for pattern in (*exclude, *layers) if not isinstance(pattern, str)]:
        raise InputError(f"exclude or layers holds a {odd[0]}; give names, as model.named_modules() lists them")
    for pattern, own in layers.items():
        require_density(own, f"layers[{pattern!r}]")
    require_block(block)
    require_distribution(distribution)
    if init not in ("magnitude", "fresh"):
        raise InputError(f"init is {init!r}; choose from magnitude, fresh")
    require_matches(exclude, [name for aliases in names.values() for name in aliases if name], "exclude")
    eligible = [module for module in names if has_sparse_form(module) or isinstance(module, SparseLayer)]
    require_matches(layers, [name for module in eligible for name in names[module]], "layers")


def _choose_densities(
    model: nn.Module,
    names: Mapping[nn.Module, list[str]],
    density: float | None,
    distribution: str,
    exclude: list[str],
    layers: Mapping[str, float],
) -> tuple[dict[nn.Module, float], dict[str, list[str]]]:
    """The density of each layer that is to be sparse, and by reason the names of those that stay dense unasked."""
    blocked = obstacles(model)
    densities: dict[nn.Module, float] = {}
    sharing: dict[str, nn.Module] = {}
    reasons = defaultdict(list)
    for module, aliases in names.items():
        if not (has_sparse_form(module) or module in blocked) or any(matches_any(name, exclude) for name in aliases):
            continue
        patterns = [pattern for pattern in layers if any(matches(name, pattern) for name in aliases)]
        own = layers[max(patterns, key=len)] if patterns else None
        if (own or density) in (None, 1):
            continue
        if module in blocked:
            reasons[blocked[module]].append(aliases[0])
        elif own:
            densities[module] = own
        else:
            sharing[aliases[0]] = module

    shapes = {name: weight_of(module).shape for name, module in sharing.items()}
    for name, share in share_density(shapes, density or 1, distribution).items():
        if share < 1:
            densities[sharing[name]] = share
        else:
            reasons["erk gives so small a layer all its weights"].append(name)
    return densities, reasons


def _largest_blocks(weight: Tensor, grid: Grid, count: int, name: str) -> Tensor:
    if weight.is_meta or not all_finite(weight):
        fault = "is on the meta device" if weight.is_meta else "has weights that are not finite"
        raise InputError(f"layer {name!r} {fault}, so none are the largest; load its weights, or give init='fresh'")
    best = RunningBest(count)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    for band in grid.tiles():
        blocks = grid.as_blocks(weight[band.start * grid.block : band.stop * grid.block])
        best.offer(band.start * grid.columns, blocks.abs().sum((2, 3), dtype=dtype))
    return best_positions(best.held, count).to(weight.device, grid.index_dtype)
