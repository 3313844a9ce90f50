"""A process whose launcher was killed would train on, unseen, and hold the run's lock."""

import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_WATCH_SECONDS = 0.2


@contextmanager
def ending_with(parent: int, scratch: Path | None = None) -> Iterator[Callable[[], None]]:
    """Kill this process, and its group if it leads one, once `parent` is gone. `scratch` is removed first.

    A peer that notices first makes this process fail before its own watch has looked, so there is a last look on the
    way out. Code that leaves by `os._exit` takes it by calling the function that this gives.
    """
    finished = threading.Event()

    def end_if_orphaned() -> None:
        if os.getppid() == parent:
            return
        if scratch is not None:
            for _ in range(3):  # the main thread may write its report meanwhile, and rename it
                shutil.rmtree(scratch, ignore_errors=True)
        kill = os.killpg if os.getpgrp() == os.getpid() else os.kill
        kill(os.getpid(), signal.SIGKILL)

    def watch() -> None:
        while not finished.wait(_WATCH_SECONDS):
            end_if_orphaned()

    threading.Thread(target=watch, name="regrow-orphan-watch", daemon=True).start()
    try:
        yield end_if_orphaned
    finally:
        finished.set()
        end_if_orphaned()
