"""One HTML page about runs. It only reads their folders, so they may still be training."""

import os
from collections.abc import Iterable
from pathlib import Path

from regrow.jobs.report.groups import group_by_seed
from regrow.jobs.report.page import render
from regrow.jobs.report.runs import read_runs
from regrow.runs.durable import write_text
from regrow.runs.outputs import destination


def report(runs: str | Path | Iterable[str | Path], to: str | Path = "report.html") -> Path:
    """Write one self-contained page about these runs, or folders of runs, and return where it is.

    `to` is an HTML file, or a folder to put `report.html` in. A file that regrow did not write is never replaced.
    No code that a run names is imported, and the page holds no path of this machine.
    """
    file = destination(to, ".html", "report")
    found = read_runs([runs] if isinstance(runs, str | os.PathLike) else runs)
    write_text(file, render(group_by_seed(found)))
    return file
