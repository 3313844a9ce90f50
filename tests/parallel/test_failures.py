import signal
import threading

import pytest

from regrow import Interrupted, RunError
from regrow.parallel.failures import Failure, first_cause

ECHO = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4321")


def cause_among(*ends):
    """The error shown when rank 0, 1, ... end in this order, each with an error or an exit status."""
    failures = [
        Failure.of_exit(rank, end) if isinstance(end, int) else Failure.of_error(rank, end)
        for rank, end in enumerate(ends)
    ]
    return first_cause(reversed(failures)).error()


@pytest.mark.parametrize(
    ("ends", "kind", "message"),
    [
        ((ValueError("first"), ValueError("second")), ValueError, "first"),
        ((ECHO, KeyError("cause")), KeyError, "cause"),
        ((ECHO, -signal.SIGSEGV), RunError, "rank 1 was killed by SIGSEGV"),
        ((ECHO, 0), RunError, "rank 1 exited with status 0"),
        ((ECHO, -signal.SIGTERM), Interrupted, "SIGTERM"),
        ((Interrupted("saved"), RunError("disk full")), RunError, "disk full"),
        ((ECHO,), RunError, "lost contact"),
    ],
)
def test_the_cause_is_shown_before_its_consequences(ends, kind, message):
    error = cause_among(*ends)
    assert type(error) is kind
    assert message in str(error)


class TwoArgumentError(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")


@pytest.mark.parametrize(
    ("error", "message"),
    [(ValueError(threading.Lock()), "ValueError"), (TwoArgumentError("a", "b"), "a in b"), (SystemExit(3), "Exit: 3")],
)
def test_an_error_that_cannot_be_raised_again_is_told_in_words(error, message):
    shown = cause_among(error)
    assert isinstance(shown, RunError)
    assert message in str(shown)
