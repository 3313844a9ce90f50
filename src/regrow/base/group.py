"""A group of processes that can pass each other values. A process on its own is a group of one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from regrow.base.channel import Channel
from regrow.base.serialization import pack_apart, packed_lengths, unpack

T = TypeVar("T")

_ONE_TRIP = 16 << 10  # bytes: a longer value needs a second collective, once its length is known
_SWAP_TAG = 1  # apart from a mailbox's messages


@dataclass(frozen=True)
class Group:
    """`rank` is this process's place among `size` members. Values arrive as `base.serialization` describes.

    `channels` lead to the other members on this host, by rank. What is on the CPU goes through them and not through
    `handle`. A job's groups share the channels, and `number` keeps their messages apart.
    """

    rank: int = 0
    size: int = 1
    handle: "dist.ProcessGroup | None" = None
    channels: Mapping[int, Channel] = field(default_factory=dict, compare=False, repr=False)
    number: int = 0

    @classmethod
    def of(cls, handle: "dist.ProcessGroup | None" = None) -> "Group":
        """Wrap a process group: by default the world, if `torch.distributed` has one."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        return cls(dist.get_rank(handle), dist.get_world_size(handle), handle)

    @property
    def shares_memory(self) -> bool:
        """Whether every two members have a channel. All members give the same answer."""
        return len(self.channels) == self.size - 1

    @property
    def mail_tag(self) -> int:
        """Marks a mailbox's messages in the channels."""
        return 2 * self.number

    def all_gather_object(self, value: T, gpu: torch.device | None = None) -> list[T]:
        """Every member's value, in rank order, on every member. Tensors on `gpu` arrive on each member's own."""
        if self.size == 1:
            return [value]
        mine, second = pack_apart(value, gpu)
        buffers = self._gather_by_channels(mine) if self.shares_memory else self._gather_by_handle(mine)
        longest_second = max(packed_lengths(buffer)[1] for buffer in buffers)
        seconds = self._gather(_with_length(second, longest_second)) if longest_second else [second] * self.size
        return [value if rank == self.rank else unpack(buffers[rank], seconds[rank]) for rank in range(self.size)]

    def broadcast(self, value: T | None, root: int = 0) -> T:
        """The value of member `root`, on every member. Meant for small values."""
        values: list[Any] = self.all_gather_object(value if self.rank == root else None)
        return values[root]

    def swap(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> None:
        """Send contiguous tensors to these members and fill others from those, in order for each pair, and wait."""
        sends, receives = ([pair for pair in transfers if pair[1].numel()] for transfers in (sends, receives))
        tag = self.mail_tag + _SWAP_TAG

        def is_shared(peer: int, tensor: Tensor) -> bool:
            return tensor.is_cpu and peer in self.channels

        operations = [
            dist.P2POp(operation, tensor, group=self.handle, tag=_SWAP_TAG, group_peer=peer)
            for operation, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in transfers
            if not is_shared(peer, tensor)
        ]
        works = dist.batch_isend_irecv(operations) if operations else ()
        backlogs = [self.channels[peer].send(tag, tensor) for peer, tensor in sends if is_shared(peer, tensor)]
        for peer, tensor in receives:
            if is_shared(peer, tensor):
                self.channels[peer].receive(tag, tensor)
        for backlog in filter(None, backlogs):
            backlog.result()
        for work in works:
            work.wait()

    def _gather_by_channels(self, mine: Tensor) -> list[Tensor]:
        tag = self.mail_tag + _SWAP_TAG
        backlogs = [channel.send(tag, mine) for channel in self.channels.values()]
        buffers = [mine if rank == self.rank else self.channels[rank].receive(tag) for rank in range(self.size)]
        for backlog in filter(None, backlogs):
            backlog.result()
        return buffers

    def _gather_by_handle(self, mine: Tensor) -> list[Tensor]:
        buffers = self._gather_on_host(_with_length(mine, _ONE_TRIP))
        longest = max(packed_lengths(buffer)[0] for buffer in buffers)
        return self._gather_on_host(_with_length(mine, longest)) if longest > _ONE_TRIP else buffers

    def _gather_on_host(self, tensor: Tensor) -> list[Tensor]:
        # After a plain `init_process_group()` the backend's name is "undefined", and with a GPU it has no CPU side.
        devices = [pair.partition(":")[0] for pair in dist.get_backend_config(self.handle).split(",")]
        return [part.cpu() for part in self._gather(tensor if "cpu" in devices else tensor.to(devices[0]))]

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor, group=self.handle)
        return gathered


def _with_length(buffer: Tensor, length: int) -> Tensor:
    """Cut short, or filled up with zeros."""
    return buffer[:length] if len(buffer) >= length else torch.constant_pad_nd(buffer, (0, length - len(buffer)))
