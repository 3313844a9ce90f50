"""Making the linear layers and convolutions of a model sparse, and dense again."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.names import require_matches, suggest
from regrow.base.seeding import generator_at
from regrow.sparse.conversion import (
    bare_matrices,
    can_revert,
    convert,
    has_sparse_form,
    is_transposed,
    keep_inputs_padded,
    module_names,
    revert,
    weight_of,
)
from regrow.sparse.densities import DISTRIBUTIONS, KEEPING_ZEROS, choose_densities, choose_targets
from regrow.sparse.int8 import require_floats
from regrow.sparse.layer import SparseLayer, allow_resizing, fresh_bias, fresh_values
from regrow.sparse.pattern import BlockSize, Grid, block_size, draw_positions, require_density
from regrow.sparse.pruning.calibration import Calibration, Cut, calibrated, calibration_for
from regrow.sparse.pruning.one_shot import CALIBRATED
from regrow.sparse.pruning.schedule import Target, pooled_weights
from regrow.sparse.pruning.shrinking import shrink
from regrow.sparse.pruning.threshold import counts_above_threshold, magnitudes
from regrow.sparse.selection import RunningBest, all_finite, best_positions
from regrow.sparse.zeros import has_many_zeros

log = logging.getLogger("regrow")

_INITS = ("magnitude", "fresh", *KEEPING_ZEROS, *CALIBRATED)


def sparse_layers(model: nn.Module) -> dict[str, SparseLayer]:
    """The model's sparse layers, each once."""
    return {name: module for name, module in model.named_modules() if isinstance(module, SparseLayer)}


def pruned_layers(model: nn.Module, exclude: Iterable[str] = ()) -> list[str]:
    """The names of the dense layers that `sparsify(model, init="pruned")` converts."""
    densities, _ = choose_densities(model, None, "uniform", list(exclude), {}, "pruned")
    return [name for name, module in model.named_modules() if module in densities]


def sparsify(
    model: nn.Module,
    density: float | None = None,
    *,
    block: BlockSize = 1,
    distribution: str = "uniform",
    init: str = "magnitude",
    exclude: str | Iterable[str] | None = None,
    layers: Mapping[str, float] | None = None,
    seed: int | None = None,
    calibration: Iterable[Any] | Calibration | None = None,
    start_density: float | None = None,
) -> None:
    """Make the model's linear layers and convolutions sparse, in place, before the optimiser or DDP sees them.

    A layer that cannot be sparse stays dense, with a warning that says why. After an error the model is unchanged.

    Args:
        model: Any module. A layer that is already sparse keeps its largest blocks, if it has more than is asked.
        density: The share of weights kept. Without it, only the layers in `layers` become sparse.
        block: Weights are kept in square blocks of this side, or with `(4, 1)` in blocks of 4 outputs x 1 input.
        distribution: `uniform` gives every layer `density`; `erk` gives small layers more and large ones less;
            `global` keeps the largest weights of all layers together.
        init: `magnitude` keeps the largest blocks as they are; `fresh` draws new weights at random positions;
            `nonzero` is `magnitude`, and also converts the layers that have many zeros, with or without a density;
            `pruned` is `nonzero` for only those whose zeros are scattered, as pruning leaves them;
            `wanda` weighs each weight by the size of its input; `sparsegpt` also corrects the weights that it keeps.
        exclude: Name patterns, such as `head` or `*.attention`, of layers that stay dense.
        layers: Densities of their own for the layers that match these patterns. The longest match counts.
        seed: Makes a layer's draws depend on this and its name alone. By default they come from the global generator.
        calibration: Batches for `wanda` and `sparsegpt`, each the model's argument or a mapping of its keywords.
        start_density: Cut only this far for now, even if that is 1, and leave the rest to a `Regrower`.
    """
    exclude = [exclude] if isinstance(exclude, str) else list(exclude or ())
    layers = layers or {}
    names = _names_in(model, "sparsify")
    block = block_size(block)
    _check_settings(model, names, density, distribution, init, exclude, layers)
    samples = calibration_for(model, init, calibration)
    densities, reasons = choose_densities(model, density, distribution, exclude, layers, init)
    if start_density is not None or distribution == "global":
        _check_start(density, start_density)
        targets = choose_targets(model, density, start_density, block, distribution, exclude, layers)
        densities |= _first_cut(model, targets, by_magnitude=init != "fresh")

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
            if init in KEEPING_ZEROS:
                _require_whole_blocks(grid, positions, values, name)
            elif len(positions) < grid.count(share):
                emptier.append(name)
        bias = fresh_bias(grid, generator, weight.dtype) if weight.is_meta else None
        made.append((module, name, grid, positions, values, bias))
    corrected: dict[SparseLayer, Tensor] = {}
    if samples:
        cuts = {module: Cut(name, grid, positions, values) for module, name, grid, positions, values, _ in made}
        for layer, kept in shrunk:
            cuts[layer] = Cut(names[layer][0], layer._grid, layer.positions[kept], layer.values.detach()[kept])
        cuts = calibrated(model, cuts, init, samples)
        made = [(module, *cuts[module], None) for module, *_ in made]
        shrunk = [(layer, torch.searchsorted(layer.positions, cuts[layer].positions)) for layer, _ in shrunk]
        corrected = {layer: cuts[layer].values for layer, _ in shrunk}
    if shrunk:
        shrink(dict(shrunk))
    for layer, values in corrected.items():
        layer.values.detach().copy_(values)
    for parts in made:
        convert(*parts)
    keep_inputs_padded(model)
    if start_density is not None:
        allow_resizing(sparse_layers(model).values())

    for reason, dense in reasons.items():
        log.warning("Left dense: %s (%s).", _listed(dense), reason)
    if emptier:
        log.warning("These keep fewer weights than was asked, since all their others are zero: %s.", _listed(emptier))
    if swollen := [name for _, name, grid, _, values, _ in made if values.numel() > grid.shape.numel()]:
        log.warning(
            "In blocks of %s, these store more than if dense: %s. Give a smaller block, or exclude them.",
            block,
            _listed(swollen),
        )
    if not sparse_layers(model) and (init in KEEPING_ZEROS or min([density or 1, *layers.values()]) < 1):
        log.warning("No layer of the model is sparse: all its linear layers and convolutions, if any, are left dense.")


def densify(model: nn.Module) -> None:
    """Give the model back the dense layers that it had, in place, with zeros for the missing connections.

    Their weights are new parameters, so an optimiser must be made afterwards.
    """
    _names_in(model, "densify")
    require_floats(model, "densify")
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
    distribution: str,
    init: str,
    exclude: list[str],
    layers: Mapping[str, float],
) -> None:
    if density is not None:
        require_density(density)
    elif not layers and init not in KEEPING_ZEROS and not any(isinstance(module, SparseLayer) for module in names):
        raise InputError(
            "nothing would be sparse; give a density, such as 0.1 for 90% sparse, or densities in `layers`"
        )
    if odd := [type(pattern).__name__ for pattern in (*exclude, *layers) if not isinstance(pattern, str)]:
        raise InputError(f"exclude or layers holds a {odd[0]}; give names, as model.named_modules() lists them")
    for pattern, own in layers.items():
        require_density(own, f"layers[{pattern!r}]")
    if distribution not in DISTRIBUTIONS:
        raise InputError(f"distribution is {distribution!r}; {suggest(str(distribution).lower(), DISTRIBUTIONS)}")
    if init not in _INITS:
        raise InputError(f"init is {init!r}; choose from {', '.join(_INITS)}")
    modules = [name for aliases in names.values() for name in aliases if name]
    require_matches(exclude, [*modules, *bare_matrices(model)], "exclude")
    eligible = [module for module in names if has_sparse_form(module) or isinstance(module, SparseLayer)]
    require_matches(layers, [name for module in eligible for name in names[module]], "layers")


def _check_start(density: float | None, start_density: float | None) -> None:
    if start_density is not None:
        require_density(start_density, "start_density")
        if start_density < (density or 0):
            raise InputError(
                f"start_density is {start_density}, below density, {density}; pruning only removes weights"
            )


def _first_cut(model: nn.Module, targets: Mapping[str, Target], *, by_magnitude: bool) -> dict[nn.Module, float]:
    """The density at which each layer starts. Weights that are yet to be drawn have no threshold, and share evenly."""

    def scores_of(name: str) -> Tensor:
        module, grid = model.get_submodule(name), targets[name].grid
        if isinstance(module, SparseLayer):
            _require_magnitudes(module.values.detach(), name)
            return magnitudes(grid.clip(module.values.detach(), module.positions))
        _require_magnitudes(weight := weight_of(module), name)
        tiles = (weight[grid.outputs_of(rows)] for rows in grid.tiles())
        return torch.cat([magnitudes(grid.as_blocks(tile)) for tile in tiles])

    shares = {name: target.start for name, target in targets.items()}
    if by_magnitude and (areas := {name: each.grid.block_area for name, each in targets.items() if each.pooled}):
        counts = counts_above_threshold(scores_of, areas, pooled_weights(targets.values(), 1), Group())
        shares |= {name: count / targets[name].grid.size for name, count in counts.items()}
    return {model.get_submodule(name): share for name, share in shares.items()}


def _largest_blocks(weight: Tensor, grid: Grid, count: int, generator: torch.Generator | None, name: str) -> Tensor:
    """At most `count` positions. A block of zeros was pruned before, and does not become a connection again."""
    _require_magnitudes(weight, name)
    best, nonzero = RunningBest(count), 0
    for rows in grid.tiles():
        sizes = magnitudes(grid.as_blocks(weight[grid.outputs_of(rows)]))
        best.offer(rows.start * grid.columns, sizes)
        nonzero += int(sizes.count_nonzero())
    # In a layer that starts at zero all blocks tie, and the first ones would serve only its first outputs.
    positions = best_positions(best.held, min(count, nonzero)) if nonzero else draw_positions(grid, count, generator)
    return positions.to(weight.device, grid.index_dtype)


def _largest_values(layer: SparseLayer, count: int, block: BlockSize, name: str) -> Tensor:
    """The indices into `values` of a sparse layer's `count` largest blocks."""
    if block not in (1, layer.block):
        raise InputError(
            f"layer {name!r} has blocks of {layer.block}, and keeps them; leave out block={block}, "
            "or call regrow.densify(model) first"
        )
    values = layer._grid.clip(layer.values.detach(), layer.positions)
    _require_magnitudes(values, name)
    best = RunningBest(count)
    best.offer(0, magnitudes(values))
    return best_positions(best.held, count).to(values.device)


def _require_magnitudes(weight: Tensor, name: str) -> None:
    if weight.is_meta or not all_finite(weight):
        fault = "is on the meta device" if weight.is_meta else "has weights that are not finite"
        raise InputError(f"layer {name!r} {fault}, so none are the largest; load its weights, or give init='fresh'")


def _require_whole_blocks(grid: Grid, positions: Tensor, values: Tensor, name: str) -> None:
    if grid.block != 1 and values.any() and has_many_zeros(values[grid.inside(positions)]):
        raise InputError(
            f"the zeros of layer {name!r} do not lie in whole blocks of {grid.block}, so they would fill in; "
            "give a smaller block"
        )
