"""The parent of a job's workers. It imports PyTorch once, forks the workers, and sees that they all end together.

A fork is safe because this process is new and computes nothing: it has no OpenMP threads and no CUDA context, and it
runs none of the user's code. Only the workers load the job.

Its arguments are `FOLDER JOB_DESCRIPTOR SIZE CHECKS SUPERVISOR_PID MODULE...`. It keeps the stop signals blocked. Each
byte on its standard input is the number of a signal to send to the workers. They leave their reports in `FOLDER/check`
and `FOLDER/job`, for the supervisor to read.
"""

import gc
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from regrow.distributed.launch.reports import Failure, Kind, read_report, write_report
from regrow.distributed.launch.shipping import load_shipped
from regrow.distributed.launch.signals import STOP_SIGNALS, ParentWatch

# PyTorch imports the second, which takes half a second, in the first backward pass.
_ALWAYS_NEEDED = ("regrow.distributed.launch.world", "torch.fx.experimental.symbolic_shapes")
_POLL_SECONDS = 0.02
_UNWIND_SECONDS = 3  # how long workers have after a failure, to close their files and report their own
_EXIT_SECONDS = 10  # how long workers that have reported may take to exit


def main(folder: Path, descriptor: int, size: int, checks: int, supervisor: int, modules: list[str]) -> None:
    if sys.platform == "linux":  # macOS's libraries do not survive a fork, so there each worker imports its own
        for module in (*_ALWAYS_NEEDED, *modules):
            import_module(module)
    gc.freeze()  # or each worker's collector would copy the pages that they share
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, workers would leave no exit status
    os.set_blocking(0, False)
    signals = bytearray()
    for name, count in [("check", 1)] * checks + [("job", size)]:
        (folder / name).mkdir()
        workers = [_Worker(folder / name, descriptor, rank, count) for rank in range(count)]
        _watch(workers, signals, supervisor)
        for worker in workers:
            worker.kill()
        if os.getppid() != supervisor:
            shutil.rmtree(folder.parent, ignore_errors=True)
            break
        if any(worker.failure is not None for worker in workers):
            break
    os._exit(0)  # there is nothing to clean up, and unloading PyTorch takes time


class _Worker:
    """A fork that leads a process group, so that its children can be ended with it."""

    def __init__(self, folder: Path, descriptor: int, rank: int, size: int) -> None:
        self._rank, self._value, self._failure = rank, folder / f"{rank}.value", folder / f"{rank}.failure"
        self.running, self.reported = True, False
        self.failure: Kind | None = None
        server, self.pid = os.getpid(), os.fork()
        with suppress(OSError):  # parent and child both set the group, since either may run first
            os.setpgid(self.pid, 0)
        if self.pid == 0:
            _work(folder, descriptor, rank, size, server)
            gc.unfreeze()  # or extension modules would report their objects as leaked
            sys.exit()  # not `os._exit`, so that the user's files are flushed and their exit handlers run

    def poll(self) -> None:
        ended, code = os.waitpid(self.pid, os.WNOHANG)  # before looking for the report, which precedes the exit
        if ended:
            self.running = False
            self._kill_group()
            if not (self._value.exists() or self._failure.exists()):
                write_report(self._failure, Failure.of_exit(self._rank, os.waitstatus_to_exitcode(code)))
        if self.failure is None and self._failure.exists():
            self.failure = read_report(self._failure).kind
        self.reported = self.failure is not None or self._value.exists()

    def kill(self) -> None:
        if self.running:
            self._kill_group()
            os.waitpid(self.pid, 0)

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
            os.killpg(self.pid, signal.SIGKILL)


def _watch(workers: list[_Worker], signals: bytearray, supervisor: int) -> None:
    """Pass on signals until the outcome is known. Workers that are saving after a signal get all the time they need."""
    forwarded, deadline = 0, float("inf")
    while running := [worker for worker in workers if worker.running]:
        if time.monotonic() > deadline or os.getppid() != supervisor:
            return
        time.sleep(_POLL_SECONDS)
        with suppress(BlockingIOError):
            signals += os.read(0, 64)
        for worker in running:
            for number in signals[forwarded:]:
                os.kill(worker.pid, number)
            worker.poll()
        forwarded = len(signals)
        if any(worker.failure not in (None, Kind.SAVED_AND_STOPPED) for worker in workers):
            deadline = min(deadline, time.monotonic() + _UNWIND_SECONDS)
        if all(worker.reported for worker in workers):
            deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)


def _work(folder: Path, descriptor: int, rank: int, size: int, server: int) -> None:
    """In the worker: run the check or the job, as `folder` is named, and write the report there."""
    # Until the job has handlers there is nothing to save, and dying of the signal works even inside a blocking call.
    _set_stop_signals(signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    watch, reporting = ParentWatch(server), threading.Lock()  # the heartbeat's thread may report too

    def report(name: str, outcome: object) -> None:
        sys.stdout.flush()  # this process may be killed once its report appears
        sys.stderr.flush()
        with reporting:
            watch.look()
            write_report(folder / name, outcome)

    def fail(error: BaseException) -> NoReturn:
        report(f"{rank}.failure", Failure.of_error(rank, error))
        os._exit(1)  # an ordinary exit would join threads that may wait on peers for ever

    def watched_job(topology: object) -> Any:
        try:
            try:
                return job(topology)
            finally:
                _set_stop_signals(signal.SIG_IGN)  # to die now would take down peers that are still saving
        except BaseException as error:
            fail(error)  # while the connections are open, so that this report is older than the peers'

    try:
        from regrow.distributed.launch.world import run_as_worker

        jobs, threads = load_shipped(descriptor)
        job, layout = jobs[folder.name]
        value = run_as_worker(watched_job, layout, threads, folder / "store", rank, size, on_silence=fail)
        report(f"{rank}.value", value if rank == 0 else None)
    except BaseException as error:
        fail(error)


def _set_stop_signals(action: signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, action)


if __name__ == "__main__":
    descriptor, size, checks, supervisor = map(int, sys.argv[2:6])
    main(Path(sys.argv[1]), descriptor, size, checks, supervisor, sys.argv[6:])
