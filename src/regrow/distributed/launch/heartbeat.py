"""Telling a process that has gone silent from one that is only slow.

A host that loses its power or its network closes no connection, so its peers would wait for it as for a slow one. The
processes therefore form a binary tree, and each takes a heartbeat from its neighbours at fixed times.

Beats are queued long before they are due, and gloo's own thread hands one over when the neighbour asks. So they go
on whatever a process is busy with, even a long call that holds the GIL, and stop if it is frozen or cut off.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import NoReturn

import torch
import torch.distributed as dist

from regrow.base.errors import RunError
from regrow.base.group import Group

OnSilence = Callable[[RunError], None]

_BEATS_IN_TIMEOUT = 10
_QUEUED_BEATS = 200  # an hour's worth, at the default timeout
_FOR_EVER = timedelta(days=365)
_SECONDS_TO_STOP = 5


def exit_at_once(error: RunError) -> NoReturn:
    """No error can be raised in the main thread, which is waiting inside a collective."""
    print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(error.exit_status)


@contextmanager
def heartbeats(group: Group, hosts: Sequence[str], timeout: float, on_silence: OnSilence) -> Iterator[None]:
    """Call `on_silence`, from another thread, once a neighbour has not answered for `timeout` seconds.

    `group` is a gloo group that nothing else uses, and `hosts` has each member's host.
    """
    tree = ((group.rank - 1) // 2, 2 * group.rank + 1, 2 * group.rank + 2)
    neighbours = [rank for rank in tree if 0 <= rank < group.size]
    interval, finished = timeout / _BEATS_IN_TIMEOUT, threading.Event()
    awaited, missed = neighbours[0], 0
    beat, heard = torch.zeros(1), torch.zeros(1)
    # A send must be kept until it is taken. No neighbour is more than a queue behind, so older ones have been.
    sends: deque[dist.Work | None] = deque(maxlen=2 * (_QUEUED_BEATS + 1) * len(neighbours))
    sends.extend(dist.isend(beat, group=group.handle, group_dst=rank) for rank in neighbours * _QUEUED_BEATS)

    def exchange() -> None:
        nonlocal awaited, missed
        started = time.monotonic()
        with suppress(RuntimeError):  # a closed connection is silence too, unless the job ends of it first
            for number in count(1):
                if finished.wait(started + number * interval - time.monotonic()):
                    return
                for awaited in neighbours:
                    if receive := dist.irecv(heard, group=group.handle, group_src=awaited):
                        receive.wait(_FOR_EVER)
                    sends.append(dist.isend(beat, group=group.handle, group_dst=awaited))
                    missed = 0

    def judge() -> None:
        """Count missed intervals and not seconds, so that a job that was suspended as a whole can go on."""
        nonlocal missed
        while not finished.wait(interval):
            missed += 1
            if missed > _BEATS_IN_TIMEOUT:
                on_silence(
                    RunError(
                        f"the process of rank {awaited}, on {hosts[awaited]}, has not answered for {timeout:g} seconds "
                        "(layout.timeout); check that host and its network, and the same command resumes"
                    )
                )
                return

    threads = [threading.Thread(target=work, name="regrow-heartbeat", daemon=True) for work in (exchange, judge)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        finished.set()
        for thread in threads:
            thread.join(_SECONDS_TO_STOP)
