"""Parameter ownership: each stage's blocks, the processes that hold a weight, and the replica that updates it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain

from torch import Tensor, nn

from regrow.base.deferred import forget
from regrow.base.errors import InputError
from regrow.base.names import matches_any, suggest
from regrow.config.layout import LayoutSection
from regrow.config.schema import Config
from regrow.distributed.planner import BlockCost, choose_split, given_split
from regrow.distributed.shards import assign_owners
from regrow.model.blocks import Block
from regrow.model.network import Network
from regrow.optim.builtin import bytes_per_weight
from regrow.sparse.sparsify import sparse_layers

# For each active block on a CPU: a copy of its position, its column, and its place in the order of each direction.
_INDEX_BYTES = 4 + 4 + 2 * 6


@dataclass(frozen=True)
class Ownership:
    """The same on every process. A process is known here by its place in its replica's pipeline."""

    split: Sequence[range]
    recomputed: frozenset[int]
    block_processes: Sequence[int]
    uses: Mapping[str, tuple[int, ...]]
    """The blocks that use each trainable parameter: several for a tied one."""
    owners: Mapping[str, int] | None
    """With a sharded optimiser, the replica that updates each trainable parameter."""

    def updates(self, replica: int, name: str) -> bool:
        return self.owners is None or self.owners[name] == replica

    def holders(self, name: str) -> tuple[int, ...]:
        return tuple(sorted({self.block_processes[block] for block in self.uses[name]}))


def assign_ownership(network: Network, config: Config, replicas: int, micro_count: int) -> Ownership:
    """`micro_count` is that of a full step, over all replicas."""
    layout = config.layout
    recomputed = recomputed_blocks(network.blocks, layout)
    if config.compute.exact and network.stateful and (replicas > 1 or recomputed):
        _refuse_stateful(network, replicas, recomputed)
    if layout.stage_count > 1 or (layout.shard_optimizer and replicas > 1):
        _refuse_shared_memory(network)
    unsplittable = unsplittable_blocks(network)
    split = given_split([block.name for block in network.blocks], layout)
    share = -(-micro_count // replicas)
    split = split or choose_split(block_costs(network, config, replicas, share), layout, share, unsplittable)
    for blocks in split:
        if blocks.start in unsplittable:
            raise InputError(
                f"layout.split cuts before block {network.blocks[blocks.start].name!r}, but the blocks on both sides "
                f"share {unsplittable[blocks.start]!r}, whose state has to stay in one stage; move the cut"
            )

    processes = [process for process, blocks in zip(layout.stage_processes, split, strict=True) for _ in blocks]
    uses: dict[str, tuple[int, ...]] = {}
    sizes = {}
    for block in network.blocks:
        for name, parameter in block.parameters.items():
            if name in network.trainable:
                uses[name], sizes[name] = (*uses.get(name, ()), block.index), parameter.numel()
    ownership = Ownership(split, recomputed, processes, uses, None)
    if not layout.shard_optimizer or replicas == 1:
        return ownership
    owners = assign_owners(sizes, {name: ownership.holders(name) for name in uses}, replicas)
    return Ownership(split, recomputed, processes, uses, owners)


def release_others(parts: Sequence[Iterable[Tensor]], ownership: Ownership, process: int) -> set[Tensor]:
    """`parts` has each block's tensors. Free those that only other processes use, and return them, now empty."""
    mine: set[Tensor] = set()
    others: set[Tensor] = set()
    for tensors, holder in zip(parts, ownership.block_processes, strict=True):
        (mine if holder == process else others).update(tensors)
    forget(released := others - mine)
    for tensor in released:
        tensor.data = tensor.new_empty(0)
    return released


def block_costs(network: Network, config: Config, replicas: int = 1, share: int = 1) -> list[BlockCost]:
    """`share` is the micro-batches that one replica has in a step."""
    recomputed = recomputed_blocks(network.blocks, config.layout)
    # The ordered sum holds a gradient for each level of its tree, and about as many again on their way to the others.
    copies = ((share + 1).bit_length() - 1) * min(replicas, 2) if config.compute.exact else 1
    shards = replicas if config.layout.shard_optimizer else 1
    state_bytes = bytes_per_weight(config.optimizer, config.precision) / shards

    def memory(name: str, parameter: Tensor) -> int:
        training_bytes = copies * max(parameter.element_size(), 4) + state_bytes
        return parameter.nbytes + round((name in network.trainable) * parameter.numel() * training_bytes)

    teacher = network.teacher
    return [
        BlockCost(
            name=block.name,
            work=measure.flops + (teacher.flops[block.index] if teacher else 0),
            parameters={name: memory(name, parameter) for name, parameter in block.parameters.items()}
            | {f"index of {block.name}": index_bytes(block.module)}
            | ({f"teacher of {block.name}": teacher.bytes_with(block.index)} if teacher else {}),
            activation_bytes=measure.activation_bytes,
            input_bytes=measure.input_bytes,
            recomputed=block.index in recomputed,
        )
        for block, measure in zip(network.blocks, network.measures, strict=True)
    ]


def index_bytes(*modules: nn.Module) -> int:
    """What the kernels keep of the sparse layers' patterns."""
    layers = {layer for module in modules for layer in sparse_layers(module).values()}
    return _INDEX_BYTES * sum(len(layer.positions) for layer in layers)


def recomputed_blocks(blocks: Sequence[Block], layout: LayoutSection) -> frozenset[int]:
    """A pattern chooses the blocks of that name, and those that hold a layer of that type."""
    if isinstance(layout.recompute, bool):
        return frozenset(block.index for block in blocks if layout.recompute)
    types = [{type(module).__name__: None for module in block.module.modules()} for block in blocks]
    chosen: set[int] = set()
    for pattern in layout.recompute:
        found = {
            block.index
            for block in blocks
            if matches_any(block.name, [pattern]) or any(fnmatchcase(name, pattern) for name in types[block.index])
        }
        if not found:
            known = dict.fromkeys([*(block.name for block in blocks), *chain(*types)])
            raise InputError(f"layout.recompute: {pattern!r} is no block and no layer type; {suggest(pattern, known)}")
        chosen |= found
    return frozenset(chosen)


def unsplittable_blocks(network: Network) -> dict[int, str]:
    """The blocks that may not start a stage, each with a module of changing state that such a cut would duplicate."""
    model = network.task.model
    changing: dict[str, nn.Module] = {name: model.get_submodule(name) for name in network.stateful}
    changing |= sparse_layers(model)
    changing |= {name: norm for name, norm in network.norms.modules.items() if norm.track_running_stats}
    members = [set(block.module.modules()) for block in network.blocks]
    unsplittable: dict[int, str] = {}
    for name, module in changing.items():
        if users := [index for index, inside in enumerate(members) if module in inside]:
            unsplittable |= dict.fromkeys(range(users[0] + 1, users[-1] + 1), name)
    return unsplittable


def _refuse_stateful(network: Network, replicas: int, recomputed: frozenset[int]) -> None:
    repeated = {module for index in recomputed for module in network.blocks[index].module.modules()}
    for name in network.stateful:
        module = network.task.model.get_submodule(name)
        if replicas > 1 or module in repeated:
            cause, hint = ("replicas", "use one replica") if replicas > 1 else ("recomputation", "do not recompute it")
            raise InputError(
                f"{name or 'the model'} ({type(module).__name__}) changes its own state in forward, so {cause} would "
                f"change the result; {hint}, or give up the same bits with compute.exact: false"
            )


def _refuse_shared_memory(network: Network) -> None:
    """Two parameters on the same memory would come to differ as soon as two processes updated them."""
    first: dict[int, str] = {}
    for name, parameter in network.task.model.named_parameters():
        other = first.setdefault(parameter.data_ptr(), name) if parameter.numel() else name
        if other != name and (name in network.trainable or other in network.trainable):
            raise InputError(
                f"{other} and {name} are two parameters on the same memory, which stages and shards cannot keep "
                "together; tie them by giving both modules the same Parameter"
            )
