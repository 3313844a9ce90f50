"""The folder that a run records itself in."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.wording import listed
from regrow.runs import config_file, durable
from regrow.runs.checkpoint import (
    CHECKPOINTS,
    SET_ASIDE,
    Checkpoint,
    by_step,
    is_checkpoint,
    last_whole_checkpoint,
    step_name,
    verify,
    write_checkpoint,
)
from regrow.runs.lock import LOCK, locking
from regrow.runs.metrics import METRICS, append_record, drop_records_after, strict_json
from regrow.runs.mlperf import MLPERF_LOG
from regrow.runs.patterns import PATTERNS, SUFFIX
from regrow.runs.state_file import STATE, Damaged
from regrow.runs.trackers import TRACKERS

_RESULT = "result.json"
_PROFILE = "profile"

log = logging.getLogger("regrow")


def newest_step(path: str | Path) -> int | None:
    """The step of a run's newest checkpoint, by its name alone."""
    return max(by_step(Path(path) / CHECKPOINTS), default=None)


def is_run(folder: Path) -> bool:
    saved = by_step(folder / CHECKPOINTS).values()
    return config_file.has_own_config(folder) or any((checkpoint / STATE).exists() for checkpoint in saved)


def is_part_of_a_run(path: Path) -> bool:
    """Whether a path is, or lies in, a checkpoint or something else that a run writes."""
    path = path.resolve()
    own = (config_file.CONFIG, METRICS, _RESULT, CHECKPOINTS, PATTERNS, _PROFILE, MLPERF_LOG, LOCK, *TRACKERS)
    return any(
        (part.name in own and is_run(part.parent)) or (is_checkpoint(part) and (part / STATE).exists())
        for part in (path, *path.parents)
    )


class RunFolder:
    """A context manager that makes the folder if need be, refuses one that is not a run's, and locks it.

    A finished run is only ever read, so it is not locked, and may lie on a read-only disk.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._checkpoints = self.path / CHECKPOINTS
        self._patterns = self.path / PATTERNS
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        self.refuse_if_foreign()
        with self._explaining_refusal():
            if not (self.path / _RESULT).exists():
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock.enter_context(locking(self.path))
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def stored_config(self) -> dict[str, Any] | None:
        return config_file.read_config(self.path)

    def write_config(self, plain: Mapping[str, Any]) -> None:
        config_file.write_config(self.path, plain)

    def result(self) -> dict[str, Any] | None:
        path = self.path / _RESULT
        if not path.exists():
            return None
        try:
            result = json.loads(path.read_bytes())
        except (OSError, ValueError):
            result = None
        if not isinstance(result, dict):
            raise InputError(f"{path} cannot be read; delete it, and the same command finishes the run again")
        return result

    def write_result(self, result: Mapping[str, Any]) -> None:
        self._sync_metrics()
        durable.write_text(self.path / _RESULT, strict_json(result, indent=2))

    def latest_checkpoint(self) -> Checkpoint | None:
        """The last whole checkpoint, after a warning for each damaged one that is newer."""
        return last_whole_checkpoint(self.path)

    def rewind(self, step: int) -> None:
        """Leave the folder as it was after `step` steps, for the run to go on from there."""
        with durable.explaining_failure(self.path):
            for folder in (self.path, self._checkpoints, self._patterns):
                durable.remove_partials(folder)
            for saved, folder in by_step(self._checkpoints).items():
                if saved > step:
                    _set_aside(folder)
            for saved, pattern in by_step(self._patterns, SUFFIX).items():
                if saved > step:
                    pattern.unlink()
            drop_records_after(self.path, step)

    def save(self, checkpoint: Checkpoint, keep: int | None) -> Path:
        """Save a checkpoint, and only then remove all but the newest `keep`. A whole one of the same step stays."""
        folder = self._checkpoints / step_name(checkpoint.step)
        self._sync_metrics()  # a resume from here will not write those lines again
        with durable.explaining_failure(folder):
            if folder.exists():
                try:
                    verify(folder)
                except Damaged:
                    _set_aside(folder)
            if not folder.exists():
                write_checkpoint(folder, checkpoint)
            up_to_now = [path for step, path in by_step(self._checkpoints).items() if step <= checkpoint.step]
            for old in up_to_now[:-keep] if keep else []:
                durable.remove(old)
        return folder

    def remove_checkpoints(self, steps: Iterable[int]) -> None:
        with durable.explaining_failure(self._checkpoints):
            for step in steps:
                durable.remove(self._checkpoints / step_name(step))

    def log(self, record: Mapping[str, Any]) -> None:
        """Add a line to the metrics. Its `step` is the number of completed steps."""
        with durable.explaining_failure(self.path / METRICS):
            append_record(self.path, record)

    def save_pattern(self, step: int, positions: Mapping[str, Tensor], sparse: Mapping[str, Any]) -> None:
        """Record each sparse layer's positions, with the descriptions that say what they index."""
        with durable.atomically(self._patterns / f"{step_name(step)}{SUFFIX}") as partial:
            durable.write_tensors(partial, positions, {"sparse": json.dumps(sparse)})

    def save_profile(self, step: int, files: Mapping[str, str]) -> Path:
        """Add texts to the profile of the steps from `step` on, and return its folder."""
        folder = self.path / _PROFILE / step_name(step)
        for name, text in files.items():
            durable.write_text(folder / name, text)
        return folder

    def refuse_if_foreign(self) -> None:
        with self._explaining_refusal():
            if not self.path.exists() or is_run(self.path):
                return
            if not self.path.is_dir():
                raise InputError(f"{self.path} is a file, and a run needs a folder; give another --out")
            names = sorted(path.name for path in self.path.iterdir() if not path.name.startswith("."))
        if names:
            raise InputError(
                f"{self.path} is not a run folder, and holds other files ({listed(names)}); "
                "give a new or empty folder as --out"
            )

    @contextmanager
    def _explaining_refusal(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self.path} cannot be a run folder: {error.strerror}; give another --out") from None

    def _sync_metrics(self) -> None:
        path = self.path / METRICS
        with durable.explaining_failure(path):
            if path.exists():
                durable.sync(path)


def _set_aside(folder: Path) -> None:
    names = (folder.with_name(f"{folder.name}{f'-{number}' if number > 1 else ''}{SET_ASIDE}") for number in count(1))
    aside = folder.rename(next(name for name in names if not name.exists()))
    log.warning(f"{folder.name} is set aside as {aside}; nothing reads it, so it can be deleted")
