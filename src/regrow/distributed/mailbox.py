"""Messages between the stages of a pipeline."""

from collections import defaultdict, deque
from collections.abc import Hashable
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from regrow.base.group import Group
from regrow.base.serialization import pack, unpack


class Mailbox:
    """Sends a value to a member of `group` without waiting, and receives by key in any order.

    Values arrive as `base.serialization` describes, except that one sent to oneself is passed as it is.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._arrived: dict[tuple[int, Hashable], deque[Any]] = defaultdict(deque)
        self._outboxes: dict[int, _Outbox] = {}

    def send(self, to: int, key: Hashable, value: object) -> None:
        if to == self._group.rank:
            self._arrived[to, key].append(value)
            return
        if to not in self._outboxes:
            self._outboxes[to] = _Outbox()
        message = pack((key, value))
        for part in (torch.tensor([len(message)]), message):
            self._outboxes[to].keep_until_sent(dist.isend(part, group=self._group.handle, group_dst=to))

    def receive(self, source: int, key: Hashable) -> Any:
        """Wait for the value that `source` sent under `key`. Those that come before it are kept for later."""
        while (source, key) not in self._arrived:
            if source == self._group.rank:
                raise LookupError(f"this process waits for {key!r} from itself, which it has not sent")
            length = self._read(source, torch.empty(1, dtype=torch.int64))
            sent_key, value = unpack(self._read(source, torch.empty(int(length), dtype=torch.uint8)))
            self._arrived[source, sent_key].append(value)
        values = self._arrived[source, key]
        if len(values) == 1:
            del self._arrived[source, key]
        return values.popleft()

    def flush(self) -> None:
        """Wait until the others have taken all that was sent to them. They do so only inside `receive`."""
        while self._outboxes:
            self._outboxes.popitem()[1].close()

    def _read(self, source: int, buffer: torch.Tensor) -> torch.Tensor:
        dist.recv(buffer, group=self._group.handle, group_src=source)
        return buffer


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
