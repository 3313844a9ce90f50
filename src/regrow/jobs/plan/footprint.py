"""The tensors that each process of a layout holds at the peak of a step, counted without running one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from operator import add

import torch
from torch import Tensor

from regrow.base.deferred import tensors_of
from regrow.base.ordered_sum import OrderedSum
from regrow.config.schema import Config
from regrow.distributed.gradient_sums import NETWORK_PIECES
from regrow.distributed.planner import process_memory
from regrow.model.blocks import Block
from regrow.model.network import Network
from regrow.optim.builtin import bytes_per_weight
from regrow.sparse.regrowth.gradients import bytes_kept
from regrow.sparse.sparsify import sparse_layers
from regrow.training.device import uses_gpu
from regrow.training.ownership import Ownership, block_costs, index_bytes


@dataclass(frozen=True)
class Footprint:
    """In bytes. `weights` includes buffers, such as a sparse layer's positions, and a teacher with its results."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    indexes: int
    """The kernels' forms of the sparse patterns."""
    regrowth: int
    """What a step that ends in a regrowth holds besides."""

    @property
    def total(self) -> int:
        return sum(astuple(self))


def footprints(network: Network, config: Config, ownership: Ownership, shares: Sequence[range]) -> list[Footprint]:
    """For each process of the pipeline, that of the replica which needs the most. `shares` are those of a full step."""
    layout, owners = config.layout, ownership.owners
    costs = [replace(cost, parameters={}) for cost in block_costs(network, config)]
    split = tuple(ownership.split)
    activations = {count: process_memory(costs, split, layout, count) for count in set(map(len, shares))}
    copies = _gradient_copies(shares, exact=config.compute.exact)
    state_bytes = bytes_per_weight(config.optimizer, config.precision)  # for every 4 wide bytes
    on_gpu = config.compute.device == "cuda" or uses_gpu(config.compute)

    found = []
    for process in sorted(set(layout.stage_processes)):
        blocks = [block for block in network.blocks if ownership.block_processes[block.index] == process]
        weight_bytes = sum(tensor.nbytes for tensor in tensors_of(*(block.module for block in blocks)))
        weight_bytes += sum(network.teacher.bytes_with(block.index) for block in blocks) if network.teacher else 0
        # A tied weight has a gradient for each of its blocks, and one state.
        uses = [(name, p) for block in blocks for name, p in block.parameters.items() if name in ownership.uses]
        gradient_bytes = sum(wide_bytes(parameter) for _, parameter in uses)
        slices, states = by_replica(uses, owners, len(shares)), by_replica(dict(uses).items(), owners, len(shares))
        slices = [size // (1 if owners else len(shares)) for size in slices]
        pieces = slices if on_gpu else [min(size, NETWORK_PIECES // len(shares)) for size in slices]
        replicas = [
            Footprint(
                weights=weight_bytes,
                gradients=whole * gradient_bytes + received * pieces[replica],
                optimizer=states[replica] // 4 * state_bytes,
                activations=activations[len(shares[replica])][process],
                indexes=index_bytes(*(block.module for block in blocks)),
                regrowth=_regrowth_bytes(network, config, blocks, len(shares[replica])),
            )
            for replica, (whole, received) in enumerate(copies)
        ]
        found.append(max(replicas, key=lambda footprint: footprint.total))
    return found


def _regrowth_bytes(network: Network, config: Config, blocks: Sequence[Block], micro_count: int) -> int:
    """A copy of each layer's gradient, its moves, and what its growth gradient is computed from."""
    if not config.sparsity or config.sparsity.method == "static":
        return 0
    total, layers = 0, sparse_layers(network.task.model)
    mode = config.precision.mode  # under autocast, a layer's input may still be in fp32
    itemsizes = 2 if mode in ("bf16", "fp16") else 4, 4 if mode == "fp32" else 2
    for block in blocks:
        for name, flops in network.measures[block.index].flops_per_block.items():
            grid, values = layers[name]._grid, layers[name].values
            if not values.requires_grad:
                continue
            total += wide_bytes(values) + round(config.sparsity.ratio * len(values)) * 2 * grid.index_dtype.itemsize
            if config.sparsity.method != "set":
                rows = flops // (6 * grid.block_area)  # a row takes three products
                total += bytes_kept(grid, micro_count * rows, itemsizes, micro_count.bit_length())
    return total


def by_replica(parameters: Iterable[tuple[str, Tensor]], owners: Mapping[str, int] | None, replicas: int) -> list[int]:
    """The wide bytes of the parameters that each replica updates: without `owners`, all of them."""
    if owners is None:
        return [sum(wide_bytes(parameter) for _, parameter in parameters)] * replicas
    sizes = [0] * replicas
    for name, parameter in parameters:
        sizes[owners[name]] += wide_bytes(parameter)
    return sizes


def _gradient_copies(shares: Sequence[range], *, exact: bool) -> list[tuple[int, int]]:
    """For each replica, the copies that `GradientSums` holds of the whole gradient, and of the replica's own slice."""
    if not exact:
        return [(1, 0)] * len(shares)
    levels = [tree_levels(share) for share in shares]
    if len(shares) == 1:
        return [(levels[0][0], 0)]
    # Each subtree left at the end has a buffer to be sent from, and a slice of one in every other replica. The
    # first is summed in its buffer.
    subtrees = sum(left for _, left in levels)
    return [(max(most + left - 1, 1), subtrees - left) for most, left in levels]


def tree_levels(share: range) -> tuple[int, int]:
    """The most partial sums that a replica holds while it adds up its share, and those left at the end."""
    tree, most = OrderedSum[int](add, share.start), 0
    for micro in share:
        tree.push(micro, 0)
        most = max(most, len(tree.subtrees))
    return most, len(tree.subtrees)


def wide_bytes(parameter: Tensor) -> int:
    """Gradients are summed in fp32, or in float64 for float64 weights."""
    return parameter.numel() * torch.promote_types(parameter.dtype, torch.float32).itemsize
