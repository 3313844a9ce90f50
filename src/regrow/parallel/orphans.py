"""A process whose launcher was killed would train on, unseen, and hold the run's lock."""

import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_WATCH_SECONDS = 0.2


@contextmanager
def ending_with(parent: int, scratch: Path | None = None) -> Iterator[None]:
    """Kill this process, and its group if it leads one, once `parent` is gone. `scratch` is removed first."""
    finished = threading.Event()

    def watch() -> None:
        while os.getppid() == parent:
            if finished.wait(_WATCH_SECONDS):
                return
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)
        kill = os.killpg if os.getpgrp() == os.getpid() else os.kill
        kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="regrow-orphan-watch", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
