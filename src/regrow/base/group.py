"""A group of processes that can pass each other values. A process on its own is a group of one."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from regrow.base.serialization import pack_apart, packed_lengths, unpack

T = TypeVar("T")

_ONE_TRIP = 16 << 10  # bytes: a longer value needs a second collective, once its length is known


@dataclass(frozen=True)
class Group:
    """`rank` is this process's place among `size` members. Values arrive as `base.serialization` describes."""

    rank: int = 0
    size: int = 1
    handle: "dist.ProcessGroup | None" = None

    @classmethod
    def of(cls, handle: "dist.ProcessGroup | None" = None) -> "Group":
        """Wrap a process group: by default the world, if `torch.distributed` has one."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        return cls(dist.get_rank(handle), dist.get_world_size(handle), handle)

    def all_gather_object(self, value: T, gpu: torch.device | None = None) -> list[T]:
        """Every member's value, in rank order, on every member. Tensors on `gpu` arrive on each member's own."""
        if self.size == 1:
            return [value]
        mine, second = pack_apart(value, gpu)
        buffers = self._gather_on_host(_with_length(mine, _ONE_TRIP))
        longest, longest_second = map(max, zip(*map(packed_lengths, buffers), strict=True))
        if longest > _ONE_TRIP:
            buffers = self._gather_on_host(_with_length(mine, longest))
        seconds = self._gather(_with_length(second, longest_second)) if longest_second else [second] * self.size
        return [value if rank == self.rank else unpack(buffers[rank], seconds[rank]) for rank in range(self.size)]

    def broadcast(self, value: T | None, root: int = 0) -> T:
        """The value of member `root`, on every member. Meant for small values."""
        values: list[Any] = self.all_gather_object(value if self.rank == root else None)
        return values[root]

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
