"""Shrinking sparse layers in a user's own loop, with the optimisers and DDP wrappers that hold their weights."""

import gc
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from regrow.base.dtensor import keep_rows
from regrow.base.optimizer_state import living_optimizers, per_weight_state
from regrow.sparse.layer import SparseLayer

regrowers: WeakSet[Any] = WeakSet()
"""Every living `Regrower`, to be told when a layer shrinks."""


def shrink(kept: Mapping[SparseLayer, Tensor]) -> None:
    """Keep these indices of each layer's blocks, in its optimiser's state and its `Regrower` too."""
    before = shrink_with(kept, living_optimizers())
    rebuild_ddp(kept)
    for regrower in regrowers:
        regrower._pruned(before)


def shrink_with(kept: Mapping[SparseLayer, Tensor], optimizers: Sequence[Optimizer]) -> dict[SparseLayer, Tensor]:
    """Shrink only the layers and these optimisers' state, and return the patterns that the layers had."""
    states = [  # first, since this refuses state that cannot shrink
        (optimizer.state[layer.values], list(state), indices)
        for layer, indices in kept.items()
        for optimizer in optimizers
        if (state := per_weight_state(optimizer, layer.values))
    ]
    before = {layer: layer.positions.clone() for layer in kept}
    for layer, indices in kept.items():
        layer._shrink(indices)
    for state, keys, indices in states:
        state.update({key: keep_rows(state[key], indices) for key in keys})
    return before


def rebuild_ddp(layers: Collection[SparseLayer]) -> None:
    """Give each DDP wrapper around these layers new gradient buckets, since it fixed their sizes when it was made.

    A module has no reference to its wrapper, and trainers hand out the bare model, so the garbage collector is asked.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return
    wrappers: list[Any] = [found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)]
    for wrapper in wrappers:
        if "reducer" not in vars(wrapper) or set(layers).isdisjoint(wrapper.modules()):
            continue
        wrapper._remove_autograd_hooks()
        wrapper.__setstate__({"process_group": wrapper.process_group})  # which makes a reducer, as after unpickling
        wrapper._has_rebuilt_buckets = wrapper._static_graph_delay_allreduce_enqueued = False
        for hook, state in wrapper._comm_hooks:
            dist._register_comm_hook(wrapper.reducer, state, hook)
