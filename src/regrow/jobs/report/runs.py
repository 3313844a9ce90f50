"""Finding the runs, and reading what each has recorded so far."""

import math
import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regrow.base.errors import InputError
from regrow.jobs.report.paths import PathHider, run_names
from regrow.runs.checkpoint import find_folders
from regrow.runs.folder import RunFolder, is_run
from regrow.runs.metrics import read_records

Series = NDArray[np.float64]
"""A row for each reading: its step, its seconds and its value, which is NaN where it was not finite."""


@dataclass(frozen=True, eq=False)
class Run:
    """Settings, results and series are all by dotted key, such as `val.loss`."""

    path: Path
    name: str
    settings: dict[str, Any]
    result: dict[str, float]
    """Empty until the run has finished."""
    series: dict[str, Series]


def read_runs(paths: Iterable[str | Path]) -> list[Run]:
    """The runs at or under these paths, each once. Their names and settings hold no path of this machine."""
    folders: dict[Path, tuple[Path, Path]] = {}
    for path in paths:
        found = find_folders(path, is_run)
        if not found:
            above = next(filter(is_run, Path(path).absolute().parents), None)
            hint = f"give the run that it is part of, {above}" if above else "give a folder that `regrow train` wrote"
            raise InputError(f"{path} holds no run; {hint}")
        for folder in found:
            folders.setdefault(folder.resolve(), (_absolute(folder), _absolute(path)))
    if not folders:
        raise InputError("a report needs a run; give at least one")
    names, hide = run_names(dict(folders.values())), PathHider()
    return [_read(real, name, hide) for real, name in zip(folders, names, strict=True)]


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (a link keeps its name)


def _read(path: Path, name: str, hide: PathHider) -> Run:
    folder = RunFolder(path)  # never entered, so it takes no lock
    result = _numbers(folder.result() or {})  # before the metrics: if it is there, they are complete
    readings: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    try:
        for record in read_records(path):
            numbers = _numbers(record)
            when = numbers["step"], numbers.get("seconds", math.nan)
            for key, value in numbers.items():
                readings[key].extend((*when, value))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}; check its permissions") from None
    series = {key: _in_step_order(np.frombuffer(values).reshape(-1, 3)) for key, values in readings.items()}
    settings = {key: value for key, value in (folder.stored_config() or {}).items() if key != "out"}
    return Run(path, name, dict(_leaves(hide(settings))), result, series)


def _in_step_order(series: Series) -> Series:
    """As a run writes them. Someone may have joined two files, though."""
    return series[series[:, 0].argsort(kind="stable")]


def _numbers(record: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: float(value) if value is not None and abs(value) <= sys.float_info.max else math.nan
        for key, value in _leaves(record)
        if value is None or isinstance(value, int | float)
    }


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
