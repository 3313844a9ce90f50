"""Making the linear layers and convolutions of a model sparse, and dense again."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.deferred import is_absent, value_of, values_of
from regrow.base.dtensor import is_under_fsdp
from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.names import require_matches, suggest
from regrow.sparse.conversion import (
    bare_matrices,
    can_revert,
    has_sparse_form,
    is_transposed,
    keep_inputs_padded,
    module_names,
    revert,
    weight_of,
)
from regrow.sparse.densities import DISTRIBUTIONS, choose_densities, choose_targets
from regrow.sparse.int8 import require_floats
from regrow.sparse.layer import SparseLayer, allow_resizing
from regrow.sparse.pattern import BlockSize, block_size, require_density
from regrow.sparse.pruning.calibration import Calibration, calibrated, calibration_for
from regrow.sparse.pruning.first_cut import Cut, cut_dense, cut_sparse, dense_scores, sparse_scores
from regrow.sparse.pruning.one_shot import CALIBRATED
from regrow.sparse.pruning.schedule import Target, pooled_weights
from regrow.sparse.pruning.shrinking import shrink
from regrow.sparse.pruning.threshold import counts_above_threshold
from regrow.sparse.zeros import KEEPING_ZEROS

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

    cuts: dict[nn.Module, Cut] = {}
    emptier, swollen = [], []
    for module, share in densities.items():
        name = names[module][0]
        if not isinstance(module, SparseLayer):
            cut = cuts[module] = cut_dense(module, name, share, block, init, seed)
            emptier += [name] * (init not in KEEPING_ZEROS and len(cut.positions) < cut.grid.count(share))
            swollen += [name] * (cut.values.numel() > cut.grid.shape.numel())
        elif (count := module._grid.count(share)) < len(module.positions):
            cuts[module] = cut_sparse(module, name, count, block)
    if samples:
        cuts = calibrated(model, cuts, init, samples)
    # A sparse layer in memory keeps its parameter, which an optimiser may hold.
    shrunk = [layer for layer in cuts if isinstance(layer, SparseLayer) and not is_absent(layer.values)]
    if shrunk:
        shrink({layer: torch.searchsorted(layer.positions, value_of(cuts[layer].positions)) for layer in shrunk})
    for layer in shrunk:
        layer.values.detach().copy_(value_of(cuts.pop(layer).values))
    for module, cut in cuts.items():
        cut.apply(module)
    keep_inputs_padded(model)
    if start_density is not None:
        allow_resizing(sparse_layers(model).values())

    for reason, dense in reasons.items():
        log.warning("Left dense: %s (%s).", _listed(dense), reason)
    if emptier:
        log.warning("These keep fewer weights than was asked, since all their others are zero: %s.", _listed(emptier))
    if swollen:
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
    if any(map(is_under_fsdp, names)):
        raise InputError(
            f"FSDP cannot exchange or resize a parameter; {action} the model first, and then call fully_shard. "
            "To prune a sharded model, give Regrower a final_density"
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
            positions, values = values_of(module.positions, module.values)
            return sparse_scores(positions, values, grid, name)
        return dense_scores(weight_of(module), grid, name)

    shares = {name: target.start for name, target in targets.items()}
    if by_magnitude and (areas := {name: each.grid.block_area for name, each in targets.items() if each.pooled}):
        counts = counts_above_threshold(scores_of, areas, pooled_weights(targets.values(), 1), Group())
        shares |= {name: count / targets[name].grid.size for name, count in counts.items()}
    return {model.get_submodule(name): share for name, share in shares.items()}
