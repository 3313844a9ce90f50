"""The folder that a run records itself in."""

import errno
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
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
    RESULT,
    SET_ASIDE,
    Checkpoint,
    by_step,
    is_checkpoint,
    last_whole_checkpoint,
    read_checkpoint,
    step_name,
    write_checkpoint,
)
from regrow.runs.digests import tensor_digests
from regrow.runs.lock import LOCK, Lock, locking
from regrow.runs.metrics import METRICS, append_record, drop_records_after, strict_json
from regrow.runs.patterns import PATTERNS, SUFFIX
from regrow.runs.state_file import STATE, Damaged
from regrow.runs.tensor_file import write_tensors
from regrow.runs.trackers import TRACKERS

MLPERF_LOG = "mlperf.log"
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
    own = (config_file.CONFIG, METRICS, RESULT, CHECKPOINTS, PATTERNS, _PROFILE, MLPERF_LOG, LOCK, *TRACKERS)
    return any(
        (part.name in own and is_run(part.parent)) or (is_checkpoint(part) and (part / STATE).exists())
        for part in (path, *path.parents)
    )


class RunFolder:
    """A context manager that makes the folder if need be, refuses one that is not a run's, and locks it.

    A finished run is only ever read, so it is not locked, and may lie on a read-only disk. Before each write it
    makes sure that the folder is still this run's.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._checkpoints = self.path / CHECKPOINTS
        self._patterns = self.path / PATTERNS
        self._stack = ExitStack()
        self._lock: Lock | None = None
        self._found: tuple[object, ...] | None = None

    def __enter__(self) -> Self:
        self.refuse_if_foreign()
        with self._explaining_refusal():
            if not (self.path / RESULT).exists():
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock = self._stack.enter_context(locking(self.path))
                self._found = self._progress()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def stored_config(self) -> dict[str, Any] | None:
        return config_file.read_config(self.path)

    def write_config(self, plain: Mapping[str, Any]) -> None:
        with self._writing(self.path / config_file.CONFIG):
            config_file.write_config(self.path, plain)

    def result(self) -> dict[str, Any] | None:
        path = self.path / RESULT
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
        with self._writing(self.path / RESULT):
            durable.write_text(self.path / RESULT, strict_json(result, indent=2))

    def latest_checkpoint(self) -> Checkpoint | None:
        """The last whole checkpoint, after a warning for each damaged one that is newer."""
        checkpoint = last_whole_checkpoint(self.path)
        if checkpoint is None and by_step(self._checkpoints) and not (self.path / RESULT).exists():
            raise InputError(
                f"every checkpoint in {self.path} is damaged, so the run cannot go on, and nothing was changed; "
                "restore one from a copy, or give another --out to start again"
            )
        return checkpoint

    def rewind(self, step: int) -> None:
        """Leave the folder as it was after `step` steps, for the run to go on from there."""
        with self._writing(self.path):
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
        """Save a checkpoint, and only then remove those that are neither the best nor among the newest `keep`."""
        folder = self._checkpoints / step_name(checkpoint.step)
        self._sync_metrics()  # a resume from here will not write those lines again
        with self._writing(folder):
            if folder.exists() and not _holds(folder, checkpoint):
                _set_aside(folder)
            if not folder.exists():
                write_checkpoint(folder, checkpoint, self._require_ownership)
            steps = [step for step in by_step(self._checkpoints) if step <= checkpoint.step]
            staying = {
                checkpoint.step,
                checkpoint.state.get("best"),
                *regular_steps(steps, checkpoint.state.get("saved_as_best", ()), keep),
            }
            self.remove_checkpoints(step for step in steps if step not in staying)
        return folder

    def remove_checkpoints(self, steps: Iterable[int]) -> None:
        with self._writing(self._checkpoints):
            for step in steps:
                durable.remove(self._checkpoints / step_name(step))

    def log(self, record: Mapping[str, Any]) -> None:
        """Add a line to the metrics. Its `step` is the number of completed steps."""
        with self._writing(self.path / METRICS):
            append_record(self.path, record)

    def save_pattern(self, step: int, positions: Mapping[str, Tensor], sparse: Mapping[str, Any]) -> None:
        """Record each sparse layer's positions, with the descriptions that say what they index."""
        file = self._patterns / f"{step_name(step)}{SUFFIX}"
        with self._writing(file), durable.atomically(file, self._require_ownership) as partial:
            write_tensors(partial, positions, {"sparse": json.dumps(sparse)})

    def save_profile(self, step: int, files: Mapping[str, str]) -> Path:
        """Add texts to the profile of the steps from `step` on, and return its folder."""
        folder = self.path / _PROFILE / step_name(step)
        with self._writing(folder):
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
    def _writing(self, path: Path) -> Iterator[None]:
        with durable.explaining_failure(path):
            self._require_ownership()
            try:
                yield
            except OSError:
                self._require_ownership()  # the likelier cause, if the folder has gone in the middle of a write
                raise

    def _require_ownership(self) -> None:
        if self._lock is None:
            return
        # Without locks, a live run shows only in that it goes on writing. Then it keeps its folder.
        if self._found is not None and self._found != self._progress():
            raise InputError(f"{self.path} is in use by a run that is still going; stop it, or give another --out")
        self._found = None
        self._lock.require_still_ours()

    def _progress(self) -> tuple[object, ...]:
        metrics = self.path / METRICS
        return newest_step(self.path), metrics.exists() and metrics.stat().st_size, (self.path / RESULT).exists()

    @contextmanager
    def _explaining_refusal(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                hint = (
                    "copy the run to a folder that is, and give that"
                    if config_file.has_own_config(self.path)
                    else "give another"
                )
                raise InputError(
                    f"{self.path} is not writable ({error.strerror}); make it so, or {hint} as --out"
                ) from None
            raise InputError(f"{self.path} cannot be a run folder: {error.strerror}; give another --out") from None

    def _sync_metrics(self) -> None:
        path = self.path / METRICS
        with durable.explaining_failure(path):
            if path.exists():
                durable.sync(path)


def regular_steps(steps: Iterable[int], saved_as_best: Collection[int], keep: int | None) -> list[int]:
    """The newest `keep` of these checkpoints, leaving out those that were saved only for being the best so far."""
    return [step for step in steps if step not in saved_as_best][-(keep or 0) :]


def _holds(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether a saved checkpoint is whole, and has these very weights."""
    try:
        return tensor_digests(read_checkpoint(folder, optimizer=False).model) == tensor_digests(checkpoint.model)
    except Damaged:
        return False


def _set_aside(folder: Path) -> None:
    names = (folder.with_name(f"{folder.name}{f'-{number}' if number > 1 else ''}{SET_ASIDE}") for number in count(1))
    aside = folder.rename(next(name for name in names if not name.exists()))
    log.warning(f"{folder.name} is set aside as {aside}; nothing reads it, so it can be deleted")
