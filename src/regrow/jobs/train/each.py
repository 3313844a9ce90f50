"""Several runs in turn, as in a sweep, and one for each checkpoint under a folder: `regrow train --each`."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from regrow.base.errors import InputError, Interrupted
from regrow.config.identity import recipe_hash
from regrow.distributed.launch.signals import STOP_SIGNALS, interruptible
from regrow.runs.checkpoint import CHECKPOINTS, find_checkpoints, verify
from regrow.runs.state_file import Damaged
from regrow.tasks.recipes import Recipe

T = TypeVar("T")
log = logging.getLogger("regrow")

_wakeup_pipes: list[int] = []


@contextmanager
def in_turn(runs: Iterable[T]) -> Iterator[Iterator[T]]:
    """Gives the runs one by one, and raises `Interrupted` in place of the next once a stop signal has come.

    A run that gets the signal in its last step finishes as if there had been none. So signals are also read from
    Python's wakeup pipe, which gets their numbers whichever handler is installed.
    """
    heard, written = os.pipe()

    def turns() -> Iterator[T]:
        for run in runs:
            with suppress(BlockingIOError):
                if number := next((each for each in os.read(heard, 1 << 16) if each in STOP_SIGNALS), None):
                    raise Interrupted(f"stopped by {signal.Signals(number).name} after a run; the same command goes on")
            yield run

    with ExitStack() as stack:
        for end in (heard, written):
            stack.callback(os.close, end)
            os.set_blocking(end, False)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(written, warn_on_full_buffer=False))
            _wakeup_pipes.append(written)
            stack.callback(_wakeup_pipes.clear)
        with interruptible():
            yield turns()


def _detach_fork() -> None:
    """The signal that ends a forked worker is not meant for the runs."""
    if _wakeup_pipes:
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_detach_fork)


def train_each(
    folder: Path, recipe_with: Callable[[Mapping[str, Any]], Recipe], run: Callable[[Recipe], dict[str, Any]]
) -> dict[str, Any]:
    """In turn. A run that has finished only gives its result, so the same call picks up where it stopped."""
    folder = folder.expanduser().absolute()
    whole = recipe_with({"model.pretrained": str(folder)})
    out = whole.config.out or Path("runs", f"{whole.name}-each-{recipe_hash(whole.config)}")
    sources = [path for path in find_checkpoints(folder) if not path.resolve().is_relative_to(out.resolve())]
    if not sources:
        raise InputError(f"--each {folder} has no checkpoint outside {out}, where the new runs go; give another --out")

    runs, damaged = [], []
    with in_turn(sources) as turns:
        for source in turns:
            try:
                verify(source)
            except Damaged as damage:
                log.warning("%s; it gets no run", damage)
                damaged.append({"checkpoint": str(source), "error": str(damage)})
                continue
            # A folder named like a checkpoint would be taken for one.
            parts = [part for part in source.relative_to(folder).parts[:-1] if part != CHECKPOINTS]
            own = out.joinpath(*parts, f"from-{source.name}")
            runs.append({"pretrained": str(source)} | run(recipe_with({"model.pretrained": str(source), "out": own})))
    if not runs:
        raise InputError(f"every checkpoint under {folder} is damaged; restore one from a copy")
    return {"out": str(out), "finished": all(each["finished"] for each in runs), "runs": runs, "damaged": damaged}
