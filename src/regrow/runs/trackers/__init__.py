"""Sending a run's figures to TensorBoard and to Weights & Biases. Their libraries are imported only when used."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.runs.trackers.board import Board
from regrow.runs.trackers.entry import Entry
from regrow.runs.trackers.weights_and_biases import WeightsAndBiases

log = logging.getLogger("regrow")

Tracker = Board | WeightsAndBiases
TRACKERS: Mapping[str, Callable[[Path, int, Mapping[str, Any]], Tracker]] = {
    "tensorboard": Board,
    "wandb": WeightsAndBiases,
}
"""Each is made from the run's folder, the step that it goes on from, and its config.

Its name is also that of its package, of its extra, and of the folder that it keeps in the run's.
"""


def require_installed(names: Iterable[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"log.trackers names {name}, which is not installed; run `pip install 'regrow[{name}]'`")


class Trackers:
    """Does nothing until it is `tracking`. A tracker that fails is left out from then on, and the run goes on."""

    def __init__(self) -> None:
        self._open: dict[str, Tracker] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    @contextmanager
    def tracking(self, names: Iterable[str], run: Path, step: int, config: Mapping[str, Any]) -> Iterator[None]:
        failed = True
        try:
            for name in dict.fromkeys(names):
                with self._excused(name):
                    self._open[name] = TRACKERS[name](run, step, config)
            yield
            failed = False
        finally:
            for name in list(self._open):
                with self._excused(name):
                    self._open.pop(name).close(failed=failed)

    def write(self, entry: Entry) -> None:
        """Call it once for a step."""
        self._tell_each(lambda tracker: tracker.write(entry))

    def conclude(self, result: Mapping[str, Any]) -> None:
        self._tell_each(lambda tracker: tracker.conclude(result))

    def _tell_each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            with self._excused(name):
                action(tracker)

    @contextmanager
    def _excused(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("%s has failed, and the run goes on without it (%s: %s)", name, type(error).__name__, error)
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close(failed=True)
