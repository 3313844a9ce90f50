"""How a process ends: on the signals that ask a run to save and stop, and when its parent is gone."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from regrow.base.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_WATCH_SECONDS = 0.2


@contextmanager
def on_signals(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` with each such signal's number. Python allows this in the main thread only; elsewhere it is off."""
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


on_stop_signals = partial(on_signals, STOP_SIGNALS)


@contextmanager
def interruptible() -> Iterator[None]:
    """End with `Interrupted` on a stop signal for which the code inside has no handler of its own."""

    def stop(number: int) -> None:
        raise KeyboardInterrupt(number)  # not an Exception, so no library on the way out swallows it

    try:
        with on_stop_signals(stop):
            yield
    except KeyboardInterrupt as error:
        raise stopped_unsaved(next((n for n in STOP_SIGNALS if n in error.args), signal.SIGINT)) from None


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A process that is started inside inherits the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def stopped_unsaved(number: int) -> Interrupted:
    return Interrupted(f"stopped by {signal.Signals(number).name}, with nothing new saved; the same command goes on")


def describe_exit(status: int) -> str:
    """A negative status is a signal, as in `subprocess`."""
    killed = -status in set(signal.Signals)
    return f"was killed by {signal.Signals(-status).name}" if killed else f"exited with status {status}"


class ParentWatch:
    """Kills this process, and its group if it leads one, once `parent` is gone.

    An orphan would train on unseen, and hold the run's lock. As a context manager, the watch ends with the block.
    """

    def __init__(self, parent: int) -> None:
        self._parent, self._finished = parent, threading.Event()
        threading.Thread(target=self._watch, name="regrow-parent-watch", daemon=True).start()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self.look()  # a peer that noticed first may have made this process fail before its own watch looked

    def look(self) -> None:
        if os.getppid() != self._parent:
            kill = os.killpg if os.getpgrp() == os.getpid() else os.kill
            kill(os.getpid(), signal.SIGKILL)

    def _watch(self) -> None:
        while not self._finished.wait(_WATCH_SECONDS):
            self.look()
