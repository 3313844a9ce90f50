"""What FSDP asks of a sparse layer. It shards `values`, and leaves `positions` whole on every rank.

FSDP cannot resize a parameter, nor can `torch.distributed.checkpoint` load a tensor of another size. So a layer that is
pruned there keeps spare slots: rows of zeros at the end of `values`, which no kernel sees. In its state dict, each has
the position -1.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from regrow.base.dtensor import assign, from_first_rank, group_of, is_sharded
from regrow.base.errors import InputError

_SPARE = -1


def share_pattern(positions: Tensor, values: Tensor, shard: Tensor, layer_name: str) -> None:
    """Give every rank the first one's pattern and weights, as DDP would. FSDP itself compares and copies nothing.

    `shard` is what FSDP has just made of `values`. A layer on the meta device gets its pattern later.
    """
    with torch.device("cpu"):
        everyone = group_of(shard).all_gather_object((list(values.shape), values.is_meta))
    shapes = [shape for shape, _ in everyone]
    if other := next((shape for shape in shapes if shape != shapes[0]), None):
        raise InputError(
            f"{_called(layer_name)} has values of shape {shapes[0]} on one rank and {other} on another; "
            "give sparsify the same weights and arguments on every rank"
        )
    if not any(is_meta for _, is_meta in everyone):
        positions.copy_(from_first_rank(positions.clone(), shard))
        assign(shard, from_first_rank(values, shard))


def refuse_shard(layer_name: str) -> NoReturn:
    raise InputError(
        f"{_called(layer_name)} is sharded, so this rank has only some of its weights; call it through the module "
        "that fully_shard was given, or call that module's unshard() on every rank first"
    )


def require_same_sharding(stored: object, sharded: bool, name: str) -> None:
    if is_sharded(stored) != sharded:
        function = "set_model_state_dict" if sharded else "get_model_state_dict"
        raise InputError(
            f"{name} is {'whole, but the layer is' if sharded else 'sharded, but the layer is not'} under FSDP; "
            f"use {function} of torch.distributed.checkpoint.state_dict, with full_state_dict=True"
        )


def with_spare_slots(tensor: Tensor, count: int) -> Tensor:
    """A layer's `positions` or `values`, with so many spare slots after them."""
    filling = 0 if tensor.is_floating_point() else _SPARE
    return torch.cat([tensor, tensor.new_full((count, *tensor.shape[1:]), filling)]) if count else tensor


def remove_spare_slots(state: dict[str, Any], prefix: str, *, of_values: bool = True) -> int:
    """Take a layer's spare slots out of a state dict, and return how many it had. What is damaged stays as it is."""
    positions, values = state.get(f"{prefix}positions"), state.get(f"{prefix}values")
    if not (isinstance(positions, Tensor) and isinstance(values, Tensor)) or positions.is_meta:
        return 0
    if positions.ndim != 1 or positions.shape != values.shape[:1] or not len(positions) or positions[-1] != _SPARE:
        return 0
    count = int((positions != _SPARE).count_nonzero())
    if not count or bool((positions[count:] != _SPARE).any()):
        return 0
    state[f"{prefix}positions"] = positions[:count]
    if of_values and not is_sharded(values):
        state[f"{prefix}values"] = values[:count]
    return len(positions) - count


def _called(layer_name: str) -> str:
    return f"sparse layer {layer_name!r}" if layer_name else "a sparse layer"
