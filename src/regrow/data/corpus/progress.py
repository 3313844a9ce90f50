"""Showing how far a long pass over a corpus has come: a bar or, without a terminal, plain lines."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from regrow.data.formats.opening import Tracker

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_bytes(purpose: str, done: int, total: int, *, enabled: bool) -> Iterator[Tracker]:
    """It writes to stderr and not to the log, since the process that does the work may be one whose log is silent."""
    console = Console(stderr=True, force_jupyter=False)
    columns = (purpose, BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar, lines = enabled and console.is_terminal, enabled and not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not bar) as progress:
        task, last_line = progress.add_task(purpose, total=total, completed=done), time.monotonic()

        def advance(size: int) -> None:
            nonlocal done, last_line
            done += size
            if bar:
                progress.update(task, completed=done)
            elif lines and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                console.out(f"{purpose}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB", highlight=False)

        yield advance
