"""The signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from regrow.base.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def on_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` with each such signal's number. Python allows this in the main thread only; elsewhere it is off."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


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
