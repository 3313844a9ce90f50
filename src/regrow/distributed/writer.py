"""The one process of a job that touches the disk, so that hosts need not share one."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from regrow.base.errors import RegrowError
from regrow.base.group import Group
from regrow.base.lazy_tensors import LazyTensor, LazyTensors, lazy
from regrow.distributed.mailbox import Mailbox

T = TypeVar("T")
Outline = dict[str, tuple[torch.dtype, torch.Size]]


@dataclass(frozen=True)
class Writer:
    """Every process of `world` calls each method, in the same order."""

    world: Group
    rank: int

    @classmethod
    def elect(cls, world: Group, claim: int) -> "Writer":
        """The process with the highest claim, such as the newest checkpoint on its disk, and of those the first."""
        claims = world.all_gather_object(claim)
        return cls(world, claims.index(max(claims)))

    @property
    def here(self) -> bool:
        return self.world.rank == self.rank

    def broadcast(self, action: Callable[[], T], abridged: Callable[[T], T] = lambda result: result) -> T:
        """Run `action` on the writer. The others get its result, `abridged` to a small size, or raise its error."""
        if not self.here:
            outcome: T | RegrowError = self.world.broadcast(None, self.rank)
            if isinstance(outcome, RegrowError):
                raise outcome
            return outcome
        try:
            result = action()
        except RegrowError as error:
            self.world.broadcast(error, self.rank)
            raise
        self.world.broadcast(abridged(result), self.rank)
        return result

    def gather(self, value: T) -> list[T]:
        """Every process's value on the writer, and nothing on the others."""
        mailbox = Mailbox(self.world)
        mailbox.send(self.rank, "gather", value)
        values = [mailbox.receive(rank, "gather") for rank in range(self.world.size) if self.here]
        mailbox.flush()
        return values

    def collect(self, mine: Mapping[str, Tensor], action: Callable[[LazyTensors], T]) -> T:
        """As `broadcast`, for an action that is given the tensors of all the processes.

        Each is fetched when it is looked up. A name that several processes have comes from the last of them.
        """
        outlines = self.gather(_outline(mine))
        if not self.here:
            self._serve(mine, [self.rank])

        def act() -> T:
            with self._fetching(self._others) as fetch:
                whole = LazyTensors({})
                for rank, outline in enumerate(outlines):
                    whole |= mine if rank == self.rank else _remote(outline, partial(fetch, rank))
                return action(whole)

        return self.broadcast(act)

    @contextmanager
    def sharing(self, tensors: Mapping[str, Tensor]) -> Iterator[LazyTensors]:
        """Every process may look up the writer's `tensors` inside, and is sent only those that it does.

        Nothing inside may wait for another process, since the writer enters only when the others have left.
        """
        outline = self.broadcast(lambda: _outline(tensors))
        if self.here:
            self._serve(tensors, self._others)
            yield lazy(tensors)
        else:
            with self._fetching([self.rank]) as fetch:
                yield _remote(outline, partial(fetch, self.rank))

    @property
    def _others(self) -> list[int]:
        return [rank for rank in range(self.world.size) if rank != self.rank]

    def _serve(self, tensors: Mapping[str, Tensor], clients: Iterable[int]) -> None:
        """Answer these processes in turn, until each has said that it is done."""
        mailbox, waiting = Mailbox(self.world), deque(clients)
        while waiting:
            client = waiting.popleft()
            if (name := mailbox.receive(client, "wanted")) is not None:
                mailbox.send(client, "tensor", tensors[name].detach())
                mailbox.flush()  # so that only one is on its way at a time
                waiting.append(client)

    @contextmanager
    def _fetching(self, servers: Iterable[int]) -> Iterator[Callable[[int, str], Tensor]]:
        """Gives `fetch(rank, name)`, for ranks that are in `_serve`."""
        mailbox = Mailbox(self.world)

        def fetch(server: int, name: str) -> Tensor:
            mailbox.send(server, "wanted", name)
            return mailbox.receive(server, "tensor")

        def dismiss() -> None:
            for server in servers:
                mailbox.send(server, "wanted", None)
            mailbox.flush()

        try:
            yield fetch
        except RegrowError:  # such as a full disk. After any other error, a server may be dead, and is not waited for.
            dismiss()
            raise
        dismiss()


def _outline(tensors: Mapping[str, Tensor]) -> Outline:
    return {name: (entry.dtype, entry.shape) for name, entry in lazy(tensors).entries.items()}


def _remote(outline: Outline, fetch: Callable[[str], Tensor]) -> LazyTensors:
    return LazyTensors({name: LazyTensor(*form, partial(fetch, name)) for name, form in outline.items()})
