"""Starting a job's processes on this host, and seeing that they all end together. It never imports PyTorch."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError, Interrupted
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.cores import wait_policy
from regrow.distributed.launch.failures import Failure, Kind, first_cause
from regrow.distributed.launch.reports import read_report
from regrow.distributed.launch.shipping import shipped
from regrow.distributed.launch.signals import on_stop_signals, stop_signals_blocked

log = logging.getLogger("regrow")

_POLL_SECONDS = 0.02
_UNWIND_SECONDS = 3  # how long workers have after a failure, to close their files and report their own
_EXIT_SECONDS = 10  # how long workers that have reported may take to exit
_CANNOT_SHIP = (
    "the job cannot be sent to other processes ({}); "
    "make files, locks and the like inside the task's function, not outside it"
)


def supervise(job: Callable[[Any], Any], layout: LayoutSection, size: int, threads: int) -> Any:
    """Rank 0's value from `size` new processes, all started again after a failure, up to `layout.restarts` times."""
    # The workers import what the caller can, without running the caller's script again.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environ = {**os.environ, **wait_policy(threads, size), "PYTHONPATH": path}
    signals: list[int] = []
    with (
        on_stop_signals(signals.append),
        shipped((job, layout, threads), _CANNOT_SHIP) as descriptor,
        tempfile.TemporaryDirectory(prefix="regrow-") as scratch,
    ):
        attempt = 0
        while True:
            attempt += 1
            outcome = _attempt(Path(scratch, str(attempt)), descriptor, size, environ, signals)
            if not isinstance(outcome, Failure):
                return outcome
            error = outcome.error()
            if attempt > layout.restarts or signals or isinstance(error, InputError | Interrupted):
                raise error
            log.warning("%s; restart %d of %d", outcome.summary, attempt, layout.restarts)


class _Worker:
    """A process in a session of its own: the terminal's Ctrl-C misses it, and its children can be ended with it."""

    def __init__(self, folder: Path, job: int, rank: int, size: int, environ: Mapping[str, str]) -> None:
        self._rank = rank
        self._report = folder / str(rank)
        arguments = map(str, (folder, job, rank, size, os.getpid()))
        command = [sys.executable, "-P", "-m", "regrow.distributed.launch.worker", *arguments]
        # The worker inherits the mask and lifts it, or an early Ctrl-C would crash its interpreter's start.
        with stop_signals_blocked():
            self._process = subprocess.Popen(
                command, env=environ, stdin=subprocess.DEVNULL, start_new_session=True, pass_fds=[job]
            )
        self.running = True
        self.reported = False
        self.outcome: Any = None

    def poll(self) -> None:
        """Take the worker's value or its `Failure`, once there is one."""
        status = self._process.poll()  # before looking for the report, which is written before the exit
        if not self.reported and self._report.exists():
            self.reported, self.outcome = True, read_report(self._report)
        if status is not None:
            self.kill()
            if not self.reported:
                self.reported, self.outcome = True, Failure.of_exit(self._rank, status)

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        """End the worker and whatever it started. Only once, since its id is free for reuse afterwards."""
        if self.running:
            self.running = False
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _attempt(folder: Path, job: int, size: int, environ: Mapping[str, str], signals: list[int]) -> Any:
    """Rank 0's value or the first `Failure`, from one set of workers, none of which is left. `job` is a descriptor."""
    folder.mkdir()
    with ExitStack() as cleanup:
        workers = []
        for rank in range(size):
            workers.append(_Worker(folder, job, rank, size, environ))
            cleanup.callback(workers[-1].kill)
        failures = _watch(workers, signals)
    return first_cause(failures) if failures else workers[0].outcome


def _watch(workers: list[_Worker], signals: list[int]) -> list[Failure]:
    """Pass on signals until the outcome is known. Workers that are saving after a signal get all the time they need."""
    forwarded, deadline = 0, float("inf")
    while True:
        for number in signals[forwarded:]:
            if number == signal.SIGINT and number in signals[:forwarded]:
                raise Interrupted("stopped at once by a second Ctrl-C; the same command resumes from the last save")
            forwarded += 1
            for worker in workers:
                worker.send_signal(number)
        for worker in workers:
            worker.poll()
        failures = [worker.outcome for worker in workers if isinstance(worker.outcome, Failure)]
        if any(failure.kind != Kind.SAVED_AND_STOPPED for failure in failures):
            deadline = min(deadline, time.monotonic() + _UNWIND_SECONDS)
        if all(worker.reported for worker in workers):
            deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
        if time.monotonic() > deadline or not any(worker.running for worker in workers):
            return failures
        time.sleep(_POLL_SECONDS)
