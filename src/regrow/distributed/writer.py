"""The one process of a job that touches the disk, so that hosts need not share one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from regrow.base.errors import RegrowError
from regrow.base.group import Group
from regrow.distributed.mailbox import Mailbox

T = TypeVar("T")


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

    def scatter(self, values: Sequence[T]) -> T:
        """Rank r gets the writer's `values[r]`. They are sent one at a time, and the others pass an empty list."""
        mailbox = Mailbox(self.world)
        for rank, value in enumerate(values):
            mailbox.send(rank, "scatter", value)
            mailbox.flush()
        return mailbox.receive(self.rank, "scatter")
