"""Finding the runs, and reading what each has recorded so far, with this machine's paths left out."""

import math
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regrow.base.errors import InputError
from regrow.runs.checkpoint import find_folders
from regrow.runs.folder import RunFolder, is_run
from regrow.runs.metrics import read_records
from regrow.runs.scores import floats_in, leaves
from regrow.runs.sweep_file import read_varied

_START = r"(?:~[\w.-]*|\.\.)?/"
_PATH = re.compile(rf"^{_START}.+|(?<![\w./*?\]-]){_START}[^\s\"',]+", re.DOTALL)  # a whole text, or a word in one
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
    varied: dict[str, Any] | None
    """For a run of a sweep, the settings besides the seed that the sweep varied."""


class _PathHider:
    """Turns `/home/ann/train.txt` into `…/train.txt`, and another path with that last name into `…/train.txt (2)`."""

    def __init__(self) -> None:
        self._paths: defaultdict[str, list[str]] = defaultdict(list)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self(part) for part in value]
        return _PATH.sub(lambda found: self._label(found[0]), value) if isinstance(value, str) else value

    def _label(self, path: str) -> str:
        name = _name(Path(path))
        if path not in (alike := self._paths[name]):
            alike.append(path)
        return _numbered(f"…/{name}", alike.index(path) + 1)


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
    names, hide = _run_names(dict(folders.values())), _PathHider()
    sweeps = {parent: read_varied(parent) for parent in {real.parent for real in folders}}
    return [
        _read(real, name, sweeps[real.parent].get(real.name), hide) for real, name in zip(folders, names, strict=True)
    ]


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (a link keeps its name)


def _read(path: Path, name: str, varied: dict[str, Any] | None, hide: _PathHider) -> Run:
    folder = RunFolder(path)  # never entered, so it takes no lock
    result = floats_in(folder.result() or {})  # before the metrics: if it is there, they are complete
    readings: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    try:
        for record in read_records(path):
            numbers = floats_in(record)
            when = numbers["step"], numbers.get("seconds", math.nan)
            for key, value in numbers.items():
                readings[key].extend((*when, value))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}; check its permissions") from None
    series = {key: _in_step_order(np.frombuffer(values).reshape(-1, 3)) for key, values in readings.items()}
    settings = {key: value for key, value in (folder.stored_config() or {}).items() if key != "out"}
    return Run(path, name, dict(leaves(hide(settings))), result, series, hide(varied))


def _in_step_order(series: Series) -> Series:
    """As a run writes them. Someone may have joined two files, though."""
    return series[series[:, 0].argsort(kind="stable")]


def _run_names(given: Mapping[Path, Path]) -> list[str]:
    """A name for each run's folder. `given` maps it to the folder that the user named: itself, or one above it.

    A name starts at that folder, or one higher if two names would be the same, and leaves out what all have in common.
    """
    names = [Path(_name(top), run.relative_to(top)) for run, top in given.items()]
    if len(set(names)) < len(names):
        names = [_name(top.parent) / name for name, top in zip(names, given.values(), strict=True)]
    common = os.path.commonpath([name.parent for name in names])
    seen, numbered = Counter[Path](), []
    for name in names:
        seen[name] += 1
        numbered.append(_numbered(str(name.relative_to(common)), seen[name]))
    return numbered


def _name(path: Path) -> str:
    return "~" if path == Path.home() else path.name  # the home folder's is the user's own


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name} ({number})"
