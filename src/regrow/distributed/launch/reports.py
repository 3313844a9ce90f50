"""The file in which a worker leaves its value or its failure, and which of several failures caused the others.

A report holds data, and never code.
"""

import signal
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

from regrow.base.encoding import Unsendable, decode, encode
from regrow.base.errors import Interrupted, LostContactError, RegrowError, RunError
from regrow.distributed.launch.signals import STOP_SIGNALS, describe_exit, stopped_unsaved

_PLAIN, _WITH_TENSORS = b"p", b"t"
_CLOSED = ("closed by peer", "reset by peer", "broken pipe", "connection refused", "socket closed")


def write_report(path: Path, outcome: object) -> None:
    """The file appears only once it is complete."""
    try:
        content = _PLAIN + encode(outcome)
    except Unsendable:
        from regrow.base.serialization import pack

        content = _WITH_TENSORS + pack(outcome).numpy().tobytes()
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.rename(path)


def read_report(path: Path) -> Any:
    """PyTorch takes seconds to load, so only a report with tensors or arrays in it does that."""
    content = path.read_bytes()
    if content.startswith(_PLAIN):
        return decode(content[1:])
    import torch

    from regrow.base.serialization import unpack

    return unpack(torch.frombuffer(bytearray(content), dtype=torch.uint8)[1:].clone())


def lost_contact(error: BaseException) -> RunError | None:
    """A clearer error, if this one only means that another process ended. Gloo's errors have no class of their own."""
    text = str(error).lower()
    of_gloo = isinstance(error, RuntimeError) and "gloo" in text and any(phrase in text for phrase in _CLOSED)
    if of_gloo or isinstance(error, LostContactError):
        return RunError("lost contact with another process of this job; the cause is in that one's output")
    return None


class Kind(IntEnum):
    """The ways to fail, from the likeliest cause to the likeliest consequence."""

    DIED = 0
    RAISED = 1
    SAVED_AND_STOPPED = 2
    STOPPED = 3
    LOST_CONTACT = 4


@dataclass(frozen=True)
class Failure:
    """One worker's failure. `raised` is None for what must not be raised again, such as a `SystemExit`."""

    kind: Kind
    when: float
    rank: int
    summary: str
    trace: str
    raised: Exception | None

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> Self:
        if lost := lost_contact(error.__cause__ or error):
            return cls._of(Kind.LOST_CONTACT, rank, lost)
        return cls._of(Kind.SAVED_AND_STOPPED if isinstance(error, Interrupted) else Kind.RAISED, rank, error)

    @classmethod
    def of_exit(cls, rank: int, status: int) -> Self:
        """A worker that ended without a report."""
        if -status in STOP_SIGNALS:
            return cls._of(Kind.STOPPED, rank, stopped_unsaved(-status))
        hint = " (the system does that when memory runs out)" if -status == signal.SIGKILL else ""
        return cls._of(Kind.DIED, rank, RunError(f"the process of rank {rank} {describe_exit(status)}{hint}"))

    @classmethod
    def _of(cls, kind: Kind, rank: int, error: BaseException) -> Self:
        raised = error if isinstance(error, Exception) else None
        summary = str(error) if isinstance(error, RegrowError) else f"{type(error).__name__}: {error}"
        return cls(kind, time.monotonic(), rank, summary, "".join(traceback.format_exception(error)), raised)

    def error(self) -> Exception:
        """The error to raise in the supervisor: of the same class where possible, with the worker's traceback."""
        error = self.raised
        if error is None or type(error) is Exception:  # its class is one that this process does not have
            return RunError(f"the process of rank {self.rank} failed:\n{self.trace.rstrip()}")
        if not isinstance(error, RegrowError):
            error.add_note(f"\nIn the process of rank {self.rank}:\n{self.trace.rstrip()}")
        return error


def first_cause(failures: Iterable[Failure]) -> Failure:
    return min(failures, key=lambda failure: (failure.kind, failure.when))
