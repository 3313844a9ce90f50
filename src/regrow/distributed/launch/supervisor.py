"""Running a job in new processes on this host, and again after a failure. This side never imports PyTorch."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError, Interrupted, RunError
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.cores import wait_policy
from regrow.distributed.launch.reports import Failure, first_cause, read_report
from regrow.distributed.launch.shipping import shipped
from regrow.distributed.launch.signals import describe_exit, on_stop_signals, stop_signals_blocked, stopped_unsaved

log = logging.getLogger("regrow")

Job = Callable[[Any], Any]

_POLL_SECONDS = 0.02
_CANNOT_SHIP = (
    "the job cannot be sent to other processes ({}); "
    "make files, locks and the like inside the task's function, not outside it"
)


def supervise(
    job: Job, layout: LayoutSection, size: int, threads: int, check: Job | None = None, preload: Sequence[str] = ()
) -> Any:
    """Rank 0's value from `size` new processes, all started again after a failure, up to `layout.restarts` times.

    `check` runs first, in a process of its own. The modules in `preload` are imported once for all processes, before
    they are forked, so importing them must not use a GPU or compute on several threads.
    """
    # The workers import what the caller can, without running the caller's script again.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environ = {**os.environ, **wait_policy(threads, size), "PYTHONPATH": path}
    jobs = {"check": (check, LayoutSection()), "job": (job, layout)}
    signals: list[int] = []
    with (
        on_stop_signals(signals.append),
        shipped((jobs, threads), _CANNOT_SHIP) as descriptor,
        tempfile.TemporaryDirectory(prefix="regrow-") as scratch,
    ):
        attempt = 0
        while True:
            attempt += 1
            (folder := Path(scratch, str(attempt))).mkdir()
            checks = check is not None and not any(Path(scratch).glob("*/job"))
            arguments = (descriptor, size, int(checks), os.getpid(), *preload)
            status = _run_forkserver(folder, arguments, descriptor, environ, signals)
            failures = [read_report(path) for path in folder.glob("*/*.failure")]
            if status:
                failures.append(Failure.of_error(0, RunError(f"the workers' parent process {describe_exit(status)}")))
            if signals and not failures:  # it came as the workers were exiting, and a caller's next job must not start
                raise stopped_unsaved(signals[0])
            if not failures:
                return read_report(folder / "job/0.value")
            failure = first_cause(failures)
            error = failure.error()
            if attempt > layout.restarts or signals or isinstance(error, InputError | Interrupted):
                raise error
            log.warning("%s; restart %d of %d", failure.summary, attempt, layout.restarts)


def _run_forkserver(
    folder: Path, arguments: Sequence[object], descriptor: int, environ: Mapping[str, str], signals: list[int]
) -> int:
    """Pass on signals until it exits, and give its status. It has a session of its own, which Ctrl-C does not reach."""
    command = [sys.executable, "-P", "-m", "regrow.distributed.launch.forkserver", *map(str, (folder, *arguments))]
    with stop_signals_blocked():
        server = subprocess.Popen(
            command, env=environ, stdin=subprocess.PIPE, bufsize=0, start_new_session=True, pass_fds=[descriptor]
        )

    def send(number: int) -> None:
        with suppress(BrokenPipeError):
            server.stdin.write(bytes([number]))  # type: ignore[union-attr]

    with server:  # which waits for it to exit
        try:
            forwarded = 0
            while server.poll() is None:
                for number in signals[forwarded:]:
                    if not any(folder.iterdir()):  # it is still importing, and has no workers to wait for
                        server.kill()
                        raise stopped_unsaved(number)
                    if number == signal.SIGINT and number in signals[:forwarded]:
                        raise Interrupted(
                            "stopped at once by a second Ctrl-C; the same command resumes from the last save"
                        )
                    send(number)
                    forwarded += 1
                time.sleep(_POLL_SECONDS)
        finally:
            send(signal.SIGKILL)
    return server.returncode
