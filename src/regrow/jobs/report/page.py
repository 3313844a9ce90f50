"""Puts the page together. Text reaches it escaped or as JSON, and it may load nothing but its own script."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2

from regrow.base.wording import as_csv, printable
from regrow.jobs.report.curves import charts
from regrow.jobs.report.groups import Group, distinguishing_settings, split_settings
from regrow.jobs.report.layers import history
from regrow.jobs.report.pictures import COLOURS, Cells, as_png
from regrow.jobs.report.summary import show_figure, spreadsheet, summarize
from regrow.runs.patterns import may_be_sparse

_HERE = Path(__file__).parent
_MOST_SPARSE_RUNS = 12
_MOST_STRIPS = 72


def render(groups: Sequence[Group]) -> str:
    differing, shared = split_settings(groups)
    columns, rows = summarize(groups)
    csv = printable(as_csv(spreadsheet(columns, rows, list(differing)))) + "\n"
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals |= {"show_figure": show_figure, "strip": _strip, "colours": COLOURS}
    page = templates.get_template("page.html").render(
        version=version("regrow"),
        written=datetime.now().astimezone(),
        groups=groups,
        runs=[run for group in groups for run in group.runs],
        columns=columns,
        rows=rows,
        csv=base64.b64encode(csv.encode("utf-8-sig")).decode(),  # the byte order mark makes Excel read it as UTF-8
        differing=differing,
        shared=shared,
        distinguishing=distinguishing_settings(differing),
        data={"groups": [group.name for group in groups], "charts": charts(groups)},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **_sparse_runs(groups),
    )
    return page.encode(errors="backslashreplace").decode()  # a folder's name need not be valid text


def _sparse_runs(groups: Sequence[Group]) -> dict[str, Any]:
    """Where there are too many to show, each group's first run goes before any group's second."""
    by_turns = [run for turn in zip_longest(*(group.runs for group in groups)) for run in turn if run]
    sparse = [run for run in by_turns if may_be_sparse(run.path)]
    chosen = [run for group in groups for run in group.runs if run in sparse[:_MOST_SPARSE_RUNS]]
    histories = {run: history(run, _MOST_STRIPS // len(chosen)) for run in chosen}
    shown = {run: found for run, found in histories.items() if found.layers}
    return {"histories": shown, "left_out": len(sparse) - len(chosen)}


def _strip(frames: Sequence[Cells]) -> dict[str, Any]:
    """Pictures of one thing over time, on one scale of colour."""
    brightest = max(float(frame.max()) for frame in frames)
    return {"pictures": [as_png(frame, brightest) for frame in frames], "brightest": brightest}
