"""One HTML page about runs. It only reads their folders, so they may still be training."""

import os
from collections.abc import Iterable
from pathlib import Path

from regrow.base.errors import InputError
from regrow.jobs.destination import destination
from regrow.jobs.report.groups import group_by_seed
from regrow.jobs.report.page import is_report, render
from regrow.jobs.report.runs import read_runs
from regrow.runs.durable import write_text

_NAME = "report.html"


def report(runs: str | Path | Iterable[str | Path], to: str | Path = _NAME) -> Path:
    """Write one self-contained page about these runs, or folders of runs, and return where it is.

    `to` is a file, or a folder to put `report.html` in. An earlier report there is replaced, and nothing else ever is.
    No code that a run names is imported.
    """
    file = destination(to, _NAME)
    if file.exists() and file.stat().st_size and not is_report(file):
        raise InputError(f"{file} exists and is not a regrow report; move it, or give another --to")
    found = read_runs([runs] if isinstance(runs, str | os.PathLike) else runs)
    write_text(file, render(group_by_seed(found)))
    return file
