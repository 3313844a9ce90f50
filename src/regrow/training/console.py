"""What a job shows on stderr: its messages, and a progress bar or, without a terminal, plain lines."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from regrow.config.recording import LogSection

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger("regrow")


class _Handler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        serious = record.levelno >= logging.WARNING
        text = f"{record.levelname.lower()}: {record.getMessage()}" if serious else record.getMessage()
        self._console.out(text, style="yellow" if serious else None, highlight=False)


@contextmanager
def speaking(section: LogSection, *, aloud: bool) -> Iterator[Console]:
    """Show regrow's messages while a job runs. One process of the job speaks for all."""
    console = Console(stderr=True, force_jupyter=False)
    handler, level, propagate = _Handler(console), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(section.level.upper() if aloud else logging.ERROR)
    log.propagate = False
    try:
        yield console
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextmanager
def showing_progress(
    console: Console, steps: range, total: int, status: Callable[[], str], *, enabled: bool
) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the completed steps. `status` is asked only when there is something to draw."""
    started = shown = time.monotonic()
    interval = 0.1 if console.is_terminal else _SECONDS_BETWEEN_LINES
    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, auto_refresh=False, disable=not (enabled and console.is_terminal)) as bar:
        task = bar.add_task("", total=total, completed=steps.start)

        def advance(step: int) -> None:
            nonlocal shown
            if not enabled or (time.monotonic() - shown < interval and step not in (steps.start + 1, steps.stop)):
                return
            shown = time.monotonic()
            left = timedelta(seconds=round((shown - started) / (step - steps.start) * (steps.stop - step)))
            line = f"step {step:,}/{total:,}  {status()}  {left} left"
            if console.is_terminal:
                bar.update(task, completed=step, description=line, refresh=True)
            else:
                log.info("%s", line)

        yield advance
