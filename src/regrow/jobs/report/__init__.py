"""One HTML page about runs. It only reads their folders, so they may still be training."""

import os
from collections.abc import Iterable
from pathlib import Path

from regrow.base.errors import InputError
from regrow.jobs.report.groups import group_by_seed
from regrow.jobs.report.page import is_report, render
from regrow.jobs.report.runs import read_runs
from regrow.runs.durable import write_text
from regrow.runs.folder import is_part_of_a_run

_NAME = "report.html"


def report(runs: str | Path | Iterable[str | Path], to: str | Path = _NAME) -> Path:
    """Write one self-contained page about these runs, or folders of runs, and return where it is.

    `to` is a file, or a folder to put `report.html` in. An earlier report there is replaced, and nothing else ever is.
    No code that a run names is imported.
    """
    file = _destination(to)
    found = read_runs([runs] if isinstance(runs, str | os.PathLike) else runs)
    write_text(file, render(group_by_seed(found)))
    return file


def _destination(to: str | Path) -> Path:
    file = Path(os.path.expanduser(to))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft)
    try:
        if file.is_dir() or str(to).endswith(os.sep):
            file /= _NAME
        if is_part_of_a_run(file):
            raise InputError(f"{file} is among a run's own files; give another --to")
        if file.exists() and not (file.is_file() and (is_report(file) or not file.stat().st_size)):
            raise InputError(f"{file} exists and is not a regrow report; move it, or give another --to")
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}; give another --to") from None
    return file
