"""The bytes that each process of a layout sends in a step, counted without running one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from regrow.config.schema import Config
from regrow.jobs.plan.footprint import by_replica, tree_levels, wide_bytes
from regrow.model.network import Network
from regrow.training.ownership import Ownership


@dataclass(frozen=True)
class Traffic:
    stages: int
    """To the other processes of its replica: activations, their gradients, and the gradients of tied weights."""
    replicas: int
    """To the same process of the other replicas: gradients, and with a sharded optimiser the new weights."""


def traffic(network: Network, config: Config, ownership: Ownership, shares: Sequence[range]) -> list[Traffic]:
    """For each process of the pipeline, the most that any replica sends. `shares` are those of a full step."""
    return [
        Traffic(
            _to_stages(network, ownership, process, max(map(len, shares))),
            _to_replicas(network, ownership, process, shares, exact=config.compute.exact),
        )
        for process in sorted(set(ownership.block_processes))
    ]


def _to_stages(network: Network, ownership: Ownership, process: int, micro_count: int) -> int:
    sent = 0
    for block, (before, after) in enumerate(pairwise(ownership.block_processes), start=1):
        if before == process != after:
            taught = network.teacher.output_bytes[block - 1] if network.teacher else 0
            sent += micro_count * (network.measures[block].input_bytes + taught)
        elif after == process != before:
            sent += micro_count * network.measures[block].returned_bytes
    for name, blocks in ownership.uses.items():
        here = sum(ownership.block_processes[block] == process for block in blocks)
        sent += here * (len(ownership.holders(name)) - 1) * wide_bytes(network.blocks[blocks[0]].parameters[name])
    return sent


def _to_replicas(network: Network, ownership: Ownership, process: int, shares: Sequence[range], *, exact: bool) -> int:
    blocks = [block for block in network.blocks if ownership.block_processes[block.index] == process]
    uses = [(name, p) for block in blocks for name, p in block.parameters.items() if name in ownership.uses]
    owners, count, whole = ownership.owners, len(shares), sum(wide_bytes(parameter) for _, parameter in uses)
    slices = by_replica(uses, owners, count) if owners else [whole // count] * count

    def sent_by(replica: int) -> int:
        if not exact:  # as a ring's all-reduce does
            gradients = 2 * whole * (count - 1) // count
        else:  # each partial sum goes out in slices, and without shards the finished slice goes back to all
            gradients = tree_levels(shares[replica])[1] * (whole - slices[replica])
            gradients += 0 if owners else (count - 1) * slices[replica]
        updated = sum(p.nbytes for name, p in dict(uses).items() if owners and owners[name] == replica)
        return gradients + (count - 1) * updated

    return max(map(sent_by, range(count)))
