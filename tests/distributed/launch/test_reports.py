import signal
import threading

import pytest

from regrow import Interrupted, RunError
from regrow.distributed.launch.reports import Failure, first_cause, read_report, write_report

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


def through_a_report(error, folder):
    write_report(folder / "report", Failure.of_error(0, error))
    return read_report(folder / "report").error()


@pytest.mark.parametrize("error", [ValueError(threading.Lock()), TwoArgumentError("a", "b")], ids=["lock", "two"])
def test_an_error_that_pickle_could_not_rebuild_keeps_its_class_and_message(error, tmp_path):
    shown = through_a_report(error, tmp_path)
    assert (type(shown), str(shown)) == (type(error), str(error))


def test_a_workers_exit_is_told_in_words_and_does_not_end_the_caller(tmp_path):
    shown = through_a_report(SystemExit(3), tmp_path)
    assert isinstance(shown, RunError)
    assert "Exit: 3" in str(shown)
