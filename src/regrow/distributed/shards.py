"""Sharing the optimiser among replicas by whole parameters, so that an update's arithmetic is the same anywhere."""

from collections import Counter
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from regrow.base.group import Group


def assign_owners(sizes: Mapping[str, int], holders: Mapping[str, tuple[int, ...]], replicas: int) -> dict[str, int]:
    """The replica that updates each parameter of the whole model: the largest first, each to the least loaded.

    `holders` names the pipeline processes that have a parameter. One that is tied across several has a single owner
    replica, and weighs on each of them there.
    """
    loads = [Counter[int]() for _ in range(replicas)]
    owners = {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        busiest = [max((load[process] for process in holders[name]), default=0) for load in loads]
        owners[name] = busiest.index(min(busiest))
        loads[owners[name]].update(dict.fromkeys(holders[name], sizes[name]))
    return {name: owners[name] for name in sizes}


def share_updates(parameters: Mapping[str, Tensor], owners: Mapping[str, int], group: Group) -> None:
    """Overwrite each parameter that has an owner with that replica's copy. All replicas must call it."""
    if group.size == 1:
        return
    transfers, works, sends, receives = [], [], [], []
    for name in sorted(parameters.keys() & owners.keys()):
        # A collective takes a tensor's memory to be contiguous, which it is in the order of its strides, or in a copy.
        parameter = parameters[name].detach()
        in_place = parameter.permute(sorted(range(parameter.dim()), key=parameter.stride, reverse=True))
        buffer = in_place.contiguous()
        transfers.append((in_place, buffer))
        if not (group.shares_memory and buffer.is_cpu):
            works.append(dist.broadcast(buffer, group=group.handle, group_src=owners[name], async_op=True))
        elif owners[name] == group.rank:
            sends += [(peer, buffer) for peer in group.channels]
        else:
            receives.append((owners[name], buffer))
    group.swap(sends, receives)
    for work in works:
        work.wait()
    for in_place, buffer in transfers:
        if buffer is not in_place:
            in_place.copy_(buffer)
        torch.autograd.graph.increment_version(in_place)
