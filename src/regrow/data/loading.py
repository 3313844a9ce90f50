"""One replica's micro-batches, step after step: fetched on the spot, or ahead of time by a `DataLoader`'s workers."""

import logging
import multiprocessing
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing import resource_tracker
from typing import Any, Self

import torch
from torch.utils.data import DataLoader

from regrow.base.errors import RunError
from regrow.config.layout import LayoutSection
from regrow.data.batches import Batches, MicroBatch
from regrow.data.fetcher import Fetcher, as_it_is, open_reply, start_worker
from regrow.distributed.launch.shipping import shipped
from regrow.distributed.launch.signals import describe_exit, on_signals, stop_signals_blocked

_SECONDS_TO_FINISH = 1
_MOST_SHARED = 128  # each micro-batch in shared memory holds a file open, and a process may have only so many
_CANNOT_SHIP = (
    "the data set or its collate cannot be sent to spawned loader workers ({}); "
    "leave that out of its pickled state, or set layout.worker_start to fork, or layout.workers to 0"
)

log = logging.getLogger("regrow")
# Outside the main thread this has no effect, and the `DataLoader` notices a death within seconds.
_on_child_exit = partial(on_signals, [signal.SIGCHLD])


class Loader:
    """A context manager. `share(micro_count)` is this replica's range, and `steps` are those it will be asked for.

    Workers take micro-batches in turn. They load `prefetch` steps ahead, or more if that leaves one with nothing to do.
    """

    def __init__(self, layout: LayoutSection, batches: Batches, share: Callable[[int], range], steps: range) -> None:
        self._batches, self._share = batches, share
        self._coming = steps
        per_step = len(self._micros(0))
        self._worker_count = min(layout.workers, per_step * len(steps))
        self._micros_ahead = layout.prefetch * per_step
        self._start = layout.worker_start or ("fork" if sys.platform == "linux" else "spawn")
        self._replies: Any = None  # the DataLoader's iterator, while there are workers

    def __enter__(self) -> Self:
        if self._worker_count and multiprocessing.current_process().daemon:
            log.warning("layout.workers has no effect in a daemon process, such as a Pool's, which may start no others")
        elif self._worker_count:
            try:
                self._start_workers()
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        replies, self._replies = self._replies, None
        if replies is None:
            return

        def kill_workers() -> None:
            for worker in replies._workers:
                worker.kill()

        # Workers finish the item that they are at. One that is stuck in a user's code does not heed SIGTERM.
        deadline = threading.Timer(_SECONDS_TO_FINISH, kill_workers)
        deadline.start()
        try:
            with _on_child_exit(lambda _: None):
                replies._shutdown_workers()
        finally:
            deadline.cancel()
            kill_workers()

    def at(self, step: int) -> list[MicroBatch]:
        """This replica's micro-batches of a step. One that is asked for again is fetched in this process."""
        while self._replies is not None and self._coming and self._coming[0] <= step:
            loaded, self._coming = self._coming[0], self._coming[1:]
            replies = self._receive(len(self._micros(loaded)))  # all of them, or the next step would get the rest
            if loaded == step:
                return [open_reply(reply) for reply in replies]
        return self._batches.fetch_many(step, self._micros(step))

    def _micros(self, step: int) -> range:
        return self._share(len(self._batches.micro_rows(step)))

    def _start_workers(self) -> None:
        with ExitStack() as stack:
            shares_memory = self._micros_ahead + self._worker_count <= _MOST_SHARED
            fetcher = Fetcher(self._batches, shares_memory)
            if self._start == "spawn":
                descriptor = stack.enter_context(shipped((self._batches, torch.get_default_dtype()), _CANNOT_SHIP))
                fetcher = Fetcher(self._batches, shares_memory, descriptor)
                with stop_signals_blocked():
                    resource_tracker.ensure_running()  # starting it lifts the block, so it must not start below
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "This DataLoader will create")  # workers that wait on a disk need no core
            loader = DataLoader(
                fetcher,
                sampler=((step, micro) for step in self._coming for micro in self._micros(step)),
                batch_size=None,
                collate_fn=as_it_is,
                num_workers=self._worker_count,
                prefetch_factor=-(-self._micros_ahead // self._worker_count),
                worker_init_fn=start_worker,
                multiprocessing_context=self._start,
                generator=torch.Generator(),  # it draws the workers' seeds, which no sample depends on
            )
            # Workers keep the stop signals blocked, so they go on loading while the trainer finishes its step.
            # PyTorch's handler for a worker's death is taken off again: it would raise anywhere, even during a save.
            with stop_signals_blocked(), _on_child_exit(lambda _: None):
                self._replies = iter(loader)

    def _receive(self, count: int) -> list[Any]:
        try:
            with _on_child_exit(lambda _: self._require_workers()):
                self._require_workers()
                return [next(self._replies) for _ in range(count)]
        except (RuntimeError, OSError, EOFError):
            self._require_workers()
            raise

    def _require_workers(self) -> None:
        for worker in self._replies._workers:
            if (status := worker.exitcode) is not None:
                guard = 'a script that spawns workers needs `if __name__ == "__main__":`; ' * (self._start == "spawn")
                raise RunError(
                    f"a loader worker (process {worker.pid}) {describe_exit(status)}; {guard}if memory ran out, lower "
                    "layout.workers or layout.prefetch, and otherwise look for the cause with layout.workers 0"
                ) from None
