"""One supervised process. Its arguments are `FOLDER JOB_DESCRIPTOR RANK SIZE SUPERVISOR_PID`."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from regrow.distributed.launch.failures import Failure
from regrow.distributed.launch.orphans import ending_with
from regrow.distributed.launch.reports import write_report
from regrow.distributed.launch.shipping import load_shipped
from regrow.distributed.launch.signals import STOP_SIGNALS

_reporting = threading.Lock()  # the heartbeat's thread may report too


def main(folder: Path, descriptor: int, rank: int, size: int, supervisor: int) -> None:
    # Until the job has handlers there is nothing to save, and dying of the signal works even inside a blocking call.
    _set_stop_signals(signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with ending_with(supervisor, scratch=folder.parent) as end_if_orphaned:

        def fail(error: BaseException) -> NoReturn:
            _report(folder / str(rank), Failure.of_error(rank, error))
            end_if_orphaned()
            os._exit(1)  # threads may be waiting on peers for good

        try:
            value = _run(folder, descriptor, rank, size, fail)
            _report(folder / str(rank), value if rank == 0 else None)
        except BaseException as error:
            fail(error)


def _run(folder: Path, descriptor: int, rank: int, size: int, fail: Callable[[BaseException], NoReturn]) -> Any:
    from regrow.distributed.launch.world import (
        run_as_worker,
    )  # PyTorch takes seconds to load, so the watch starts first

    job, layout, threads = load_shipped(descriptor)

    def watched_job(topology: object) -> Any:
        try:
            try:
                return job(topology)
            finally:
                _set_stop_signals(signal.SIG_IGN)  # to die now would take down peers that are still saving
        except BaseException as error:
            fail(error)  # while the connections are open, so before any echo of it

    return run_as_worker(watched_job, layout, threads, folder / "store", rank, size, on_silence=fail)


def _set_stop_signals(action: signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, action)


def _report(path: Path, outcome: object) -> None:
    """The supervisor may kill this process as soon as the file appears."""
    sys.stdout.flush()
    sys.stderr.flush()
    with _reporting:
        write_report(path, outcome)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
