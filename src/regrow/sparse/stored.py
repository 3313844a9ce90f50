"""Sparse layers in a checkpoint: what must be kept beside the tensors, and reading them back.

A layer's description is JSON, and a stored format:

    {"kind": "linear", "out_features": 300, "in_features": 784, "block": 1, "blocks": 23520,
     "transposed": false, "aliases": []}
    {"kind": "conv2d", "out_channels": 32, "in_channels": 16, "kernel_size": [3, 3], "block": 1, "blocks": 461,
     "aliases": []}

`block` is a side, or `[outputs, inputs]`. `blocks` counts the active ones, `transposed` says that the dense
layer stores its weight as `[in, out]`, and `aliases` are the other names of a layer that the model holds twice.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.deferred import is_absent
from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensor, LazyTensors, lazy
from regrow.sparse.conversion import (
    convert,
    has_sparse_form,
    keep_inputs_padded,
    module_names,
    obstacles,
    shape_of,
)
from regrow.sparse.deferred import convert_later, stored_weights
from regrow.sparse.int8 import Int8Linear
from regrow.sparse.layer import SparseLayer, check_values
from regrow.sparse.pattern import BlockSize, Grid, is_whole

Descriptions = Mapping[str, Mapping[str, Any]]


def describe(model: nn.Module) -> dict[str, dict[str, Any]]:
    """A description of each sparse layer, by name."""
    return {
        name: {
            **_outline(layer),
            "block": _stored_block(layer._grid.block),
            "blocks": len(layer.values),
            "aliases": aliases,
        }
        for layer, (name, *aliases) in module_names(model).items()
        if isinstance(layer, SparseLayer) or (isinstance(layer, Int8Linear) and layer.gaps is not None)
    }


def restore(model: nn.Module, descriptions: Descriptions) -> None:
    """Make the described layers sparse, ready for `load_state_dict`. Until then their weights mean nothing."""
    for module, (name, grid, count) in described_layers(model, descriptions).items():
        weights = stored_weights(module)
        if isinstance(module, SparseLayer) and weights.shape == (count, *grid.block_shape) and not weights.is_meta:
            continue
        if is_absent(weights):
            convert_later(module, name, grid, count, partial(blank, grid, count))
        else:
            convert(module, name, grid, *blank(grid, count), torch.zeros(grid.out_features, device="cpu"))
    keep_inputs_padded(model)


def blank(grid: Grid, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` positions, and zeros for their values."""
    positions = torch.arange(count, dtype=grid.index_dtype, device="cpu")
    return positions, torch.zeros(count, *grid.block_shape, device="cpu")


def described_layers(model: nn.Module, descriptions: Descriptions) -> dict[nn.Module, tuple[str, Grid, int]]:
    """The name, grid and number of blocks for each of the model's layers that is described. Each must fit."""
    modules = dict(model.named_modules(remove_duplicate=False))
    blocked = obstacles(model)
    changes = {}
    for name, description in descriptions.items():
        grid, count = read_description(name, description)
        for alias in (name, *description["aliases"]):
            module = modules.get(alias)
            if module is None or not (has_sparse_form(module) or isinstance(module, SparseLayer)):
                fault = "the model has no linear layer or convolution of that name"
            elif module in blocked:
                fault = f"the model's layer cannot be ({blocked[module]})"
            elif (shape := list(shape_of(module))) != list(grid.shape):
                fault = f"its shape is {list(grid.shape)} and the model's is {shape}"
            else:
                changes[module] = name, grid, count
                continue
            raise InputError(
                f"{alias!r} is stored as a sparse layer, but {fault}; load it into the model that saved it"
            )
    return changes


def misfit(error: RuntimeError) -> str:
    """What `load_state_dict` found wrong, on one line."""
    return " ".join(str(error).partition("\n")[2].split())[:500]


def densify(state_dict: Mapping[str, Tensor], descriptions: Descriptions) -> dict[str, Tensor]:
    """The state dict of the model as it was before `sparsify`, with zeros for the missing connections."""
    return dict(lazily_dense(state_dict, descriptions))


def lazily_dense(state_dict: Mapping[str, Tensor], descriptions: Descriptions) -> LazyTensors:
    """As `densify`, but each weight is made only when it is looked up."""
    dense = dict(lazy(state_dict).entries)
    for name, description in descriptions.items():
        grid, count = read_description(name, description)
        transposed = not grid.kernel and description["transposed"]
        for alias in (name, *description["aliases"]):
            prefix = f"{alias}." if alias else ""
            try:
                positions, values = dense.pop(f"{prefix}positions"), dense.pop(f"{prefix}values")
            except KeyError as missing:
                raise InputError(f"the stored tensors lack {missing}; the checkpoint is damaged") from None
            load = partial(_dense_weight, prefix, grid, count, positions, values, transposed=transposed)
            dense[f"{prefix}weight"] = LazyTensor(values.dtype, grid.shape[:: -1 if transposed else 1], load)
    return LazyTensors(dense)


def _dense_weight(
    prefix: str, grid: Grid, count: int, positions: LazyTensor, values: LazyTensor, *, transposed: bool
) -> Tensor:
    places, blocks = positions.load(), values.load()
    grid.check(places, count, f"{prefix}positions")
    check_values(blocks, count, grid, f"{prefix}values")
    weight = grid.to_dense(blocks.detach(), places)
    return weight.T.contiguous() if transposed else weight


def _stored_block(block: BlockSize) -> int | list[int]:
    return list(block) if isinstance(block, tuple) else block


def _outline(layer: SparseLayer | Int8Linear) -> dict[str, Any]:
    outputs, inputs, *kernel = layer._grid.shape
    if kernel:
        return {"kind": "conv2d", "out_channels": outputs, "in_channels": inputs, "kernel_size": kernel}
    return {"kind": "linear", "out_features": outputs, "in_features": inputs, "transposed": layer._transposed}


def read_description(name: str, description: Mapping[str, Any]) -> tuple[Grid, int]:
    """The grid and the number of active blocks of a description, which came from a file and may be anything."""
    match description:
        case {"kind": "linear", "out_features": outputs, "in_features": inputs, "transposed": bool()}:
            shape = [outputs, inputs]
        case {"kind": "conv2d", "out_channels": outputs, "in_channels": inputs, "kernel_size": [height, width]}:
            shape = [outputs, inputs, height, width]
        case _:
            shape = []
    match description:
        case {"block": block, "blocks": count, "aliases": [*aliases]} if shape:
            sides = block if isinstance(block, list) else [block]
            if all(map(is_whole, (*shape, *sides, count))) and all(isinstance(alias, str) for alias in aliases):
                grid = Grid.of(shape, block)
                if count <= grid.size and grid.size * grid.block_area < 2**63:
                    return grid, count
    raise InputError(
        f"the description of sparse layer {name!r} is damaged, or from a newer regrow: {description!r:.300}"
    )
