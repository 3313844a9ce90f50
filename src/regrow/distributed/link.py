"""Values that hold tensors on a GPU, passed between processes without a trip through the host.

A value's outline, with a meta tensor in place of each of those, travels on gloo as any other value does. Their bytes
follow as one buffer on NCCL. So no host ever waits for its GPU, and yet shapes may change from message to message.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from regrow.base.group import Group
from regrow.base.pytree import map_tensors, tensors_in
from regrow.base.serialization import aligned, standard_format
from regrow.distributed.mailbox import Mailbox

T = TypeVar("T")


def gather(group: Group, value: T, device: torch.device) -> list[T]:
    """As `Group.all_gather_object`, but what is on `device` arrives on each member's own."""
    if group.size == 1 or device.type == "cpu":
        return group.all_gather_object(value)
    outlines = group.all_gather_object(_outline(value, device))
    size = max(map(_size, outlines))
    buffers = [_buffer(size, device) for _ in outlines]
    if size:
        dist.all_gather(buffers, _packed(value, outlines[group.rank], _buffer(size, device)), group=group.handle)
    return list(map(_filled, outlines, buffers))


class Link:
    """As a `Mailbox`, but what is on `device` arrives on the receiver's own.

    NCCL's sends and receives block in order. So all members must call `send` and `expect` in the order of one list of
    the messages, as `schedule.process_order` gives it. `receive` may come at any time after `expect`.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._mailbox = Mailbox(group)
        self._sends: list[dist.Work] = []
        self._expected: dict[tuple[int, Hashable], tuple[Any, Tensor, dist.Work | None]] = {}

    def send(self, to: int, key: Hashable, value: object) -> None:
        if not self._is_direct(to):
            self._mailbox.send(to, key, value)
            return
        outline = _outline(value, self._device)
        self._mailbox.send(to, key, outline)
        if size := _size(outline):
            buffer = _packed(value, outline, _buffer(size, self._device))
            sends = [*self._sends, dist.isend(buffer, group=self._group.handle, group_dst=to)]
            self._sends = [send for send in sends if send and not send.is_completed()]

    def expect(self, source: int, key: Hashable) -> None:
        if self._is_direct(source):
            outline = self._mailbox.receive(source, key)
            buffer = _buffer(_size(outline), self._device)
            work = dist.irecv(buffer, group=self._group.handle, group_src=source) if len(buffer) else None
            self._expected[source, key] = outline, buffer, work

    def receive(self, source: int, key: Hashable) -> Any:
        if not self._is_direct(source):
            return self._mailbox.receive(source, key)
        outline, buffer, work = self._expected.pop((source, key))
        if work:
            work.wait()  # on NCCL it is the GPU's queue that waits, not the host
        return _filled(outline, buffer)

    def flush(self) -> None:
        while self._sends:
            self._sends.pop().wait()
        self._mailbox.flush()

    def _is_direct(self, peer: int) -> bool:
        return self._device.type != "cpu" and peer != self._group.rank


def _outline(value: Any, device: torch.device) -> Any:
    def hollow(tensor: Tensor) -> Tensor:
        if tensor.device != device:
            return tensor
        meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", memory_format=standard_format(tensor))
        return meta.requires_grad_(tensor.requires_grad)

    return map_tensors(hollow, value)


def _size(outline: Any) -> int:
    return sum(aligned(tensor.nbytes) for tensor in tensors_in(outline) if tensor.is_meta)


def _buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


@torch.no_grad()
def _packed(value: Any, outline: Any, buffer: Tensor) -> Tensor:
    for tensor, place in zip(tensors_in(value), tensors_in(_filled(outline, buffer)), strict=True):
        if place is not tensor:
            place.copy_(tensor)
    return buffer


def _filled(outline: Any, buffer: Tensor) -> Any:
    """The value, with its tensors in `buffer`, end to end."""
    end = 0

    def fill(meta: Tensor) -> Tensor:
        nonlocal end
        if not meta.is_meta:
            return meta
        start, end = end, end + aligned(meta.nbytes)
        elements = buffer[start : start + meta.nbytes].view(meta.dtype)
        return elements.as_strided(meta.shape, meta.stride()).data.requires_grad_(meta.requires_grad)

    return map_tensors(fill, outline)
