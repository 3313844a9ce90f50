"""Messages between the stages of a pipeline."""

from collections import defaultdict, deque
from collections.abc import Hashable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from regrow.base.group import Group
from regrow.base.serialization import pack_apart, packed_lengths, unpack


class Mailbox:
    """Sends a value to a member of `group` without waiting, and receives by key in any order.

    Values arrive as `base.serialization` describes, except that one sent to oneself is passed as it is. They go
    through the group's shared memory to a member on this host, and by gloo to any other.

    Tensors on `gpu` follow the rest on NCCL and arrive on the receiver's GPU, so no host waits for its own. NCCL's
    sends and receives block in order. So all members must then call `send` and `expect` in the order of one list of
    the messages, as `schedule.process_order` gives it. `receive` may come at any time after `expect`.
    """

    def __init__(self, group: Group, gpu: torch.device | None = None) -> None:
        self._group, self._gpu = group, gpu
        self._arrived: dict[tuple[int, Hashable], deque[tuple[Any, dist.Work | None]]] = defaultdict(deque)
        self._outboxes: dict[int, _Outbox] = {}
        self._backlogs: dict[int, Future[None]] = {}  # the last for each member, which ends after those before it
        self._gpu_sends: list[dist.Work] = []

    def send(self, to: int, key: Hashable, value: object) -> None:
        if to == self._group.rank:
            self._arrived[to, key].append((value, None))
            return
        message, on_gpu = pack_apart((key, value), self._gpu)
        self._write(to, message)
        if len(on_gpu):
            sends = [*self._gpu_sends, dist.isend(on_gpu, group=self._group.handle, group_dst=to)]
            self._gpu_sends = [send for send in sends if send and not send.is_completed()]

    def expect(self, source: int, key: Hashable) -> None:
        """Start to receive the value's tensors on the GPU. Without a GPU it does nothing."""
        if self._gpu is not None and source != self._group.rank:
            self._read_until(source, key)

    def receive(self, source: int, key: Hashable) -> Any:
        """Wait for the value that `source` sent under `key`. Those that come before it are kept for later."""
        self._read_until(source, key)
        values = self._arrived[source, key]
        if len(values) == 1:
            del self._arrived[source, key]
        value, filling = values.popleft()
        if filling:
            filling.wait()  # on NCCL it is the GPU's queue that waits, not the host
        return value

    def flush(self) -> None:
        """Wait until all that was sent has left this process. For that the others may have to `receive` it."""
        while self._gpu_sends:
            self._gpu_sends.pop().wait()
        while self._backlogs:
            self._backlogs.popitem()[1].result()
        while self._outboxes:
            self._outboxes.popitem()[1].close()

    def _read_until(self, source: int, key: Hashable) -> None:
        while (source, key) not in self._arrived:
            if source == self._group.rank:
                raise LookupError(f"this process waits for {key!r} from itself, which it has not sent")
            message = self._read(source)
            on_gpu = message.new_empty(packed_lengths(message)[1], device=self._gpu)
            filling = dist.irecv(on_gpu, group=self._group.handle, group_src=source) if len(on_gpu) else None
            sent_key, value = unpack(message, on_gpu)
            self._arrived[source, sent_key].append((value, filling))

    def _write(self, to: int, message: torch.Tensor) -> None:
        if channel := self._group.channels.get(to):
            if backlog := channel.send(self._group.mail_tag, message):
                self._backlogs[to] = backlog
            return
        if to not in self._outboxes:
            self._outboxes[to] = _Outbox()
        for part in (torch.tensor([len(message)]), message):
            self._outboxes[to].keep_until_sent(dist.isend(part, group=self._group.handle, group_dst=to))

    def _read(self, source: int) -> torch.Tensor:
        if channel := self._group.channels.get(source):
            return channel.receive(self._group.mail_tag)
        length = torch.empty(1, dtype=torch.int64)
        dist.recv(length, group=self._group.handle, group_src=source)
        message = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(message, group=self._group.handle, group_src=source)
        return message


class _Outbox:
    """Holds the sends to one member, and so their buffers, until each is done.

    Gloo cannot be asked whether a send is done, only waited on, so a thread does the waiting.
    """

    def __init__(self) -> None:
        self._sends: SimpleQueue[dist.Work | None] = SimpleQueue()
        self._error: RuntimeError | None = None
        self._thread = Thread(target=self._wait_for_each, name="regrow-outbox", daemon=True)
        self._thread.start()

    def keep_until_sent(self, send: "dist.Work | None") -> None:
        self._sends.put(send)

    def close(self) -> None:
        self._sends.put(None)
        self._thread.join()
        if self._error is not None:
            raise self._error

    def _wait_for_each(self) -> None:
        try:
            while (send := self._sends.get()) is not None:
                send.wait()
                del send
        except RuntimeError as error:
            self._error = error
