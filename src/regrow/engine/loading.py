"""One replica's micro-batches, step after step: fetched on the spot, or ahead of time by worker processes."""

import sys
from collections import deque
from collections.abc import Callable
from itertools import cycle
from typing import Self

from regrow.config.layout import LayoutSection
from regrow.engine.batches import Batches, MicroBatch
from regrow.engine.loader_worker import Worker, pickled_for_spawn


class Loader:
    """A context manager. `share(micro_count)` is this replica's range, and `steps` are those it will be asked for.

    Workers take micro-batches in turn. They load `prefetch` steps ahead, or more if that leaves one with nothing to do.
    """

    def __init__(
        self,
        batches: Batches,
        share: Callable[[int], range],
        steps: range,
        *,
        workers: int = 0,
        prefetch: int = 2,
        start: str | None = None,
    ) -> None:
        self._batches, self._share = batches, share
        self._unordered = steps
        self._ordered: deque[tuple[int, list[Worker]]] = deque()
        per_step = len(self._micros(0))
        self._worker_count = min(workers, per_step * len(steps))
        self._ahead = max(prefetch, -(-workers // max(per_step, 1)))
        self._forks = start == "fork" or (start is None and sys.platform == "linux")
        self._workers: list[Worker] = []

    @classmethod
    def on(cls, layout: LayoutSection, batches: Batches, share: Callable[[int], range], steps: range) -> Self:
        return cls(batches, share, steps, workers=layout.workers, prefetch=layout.prefetch, start=layout.worker_start)

    def __enter__(self) -> Self:
        try:
            self._start_workers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        while self._workers:
            self._workers.pop().end()

    def at(self, step: int) -> list[MicroBatch]:
        """This replica's micro-batches of a step. One that is asked for again is fetched in this process."""
        while self._ordered and self._ordered[0][0] <= step:
            ordered, workers = self._ordered.popleft()
            self._order_ahead()
            replies = [worker.receive() for worker in workers]  # all of them, or the next step would get the rest
            if ordered == step:
                return [_unless_error(reply) for reply in replies]
        return self._batches.fetch_many(step, self._micros(step))

    def _micros(self, step: int) -> range:
        return self._share(len(self._batches.micro_rows(step)))

    def _start_workers(self) -> None:
        if not self._worker_count:
            return
        for _ in range(self._worker_count):
            self._workers.append(Worker.fork(self._batches) if self._forks else Worker.spawn())
        if not self._forks:  # only now, so that they all import PyTorch at once
            pickled = pickled_for_spawn(self._batches)
            for worker in self._workers:
                worker.send(pickled)
        self._turns = cycle(self._workers)
        self._order_ahead()

    def _order_ahead(self) -> None:
        while self._unordered and len(self._ordered) < self._ahead:
            step, self._unordered = self._unordered[0], self._unordered[1:]
            self._ordered.append((step, [next(self._turns).order(step, micro) for micro in self._micros(step)]))


def _unless_error(reply: MicroBatch | Exception) -> MicroBatch:
    if isinstance(reply, Exception):
        raise reply
    return reply
