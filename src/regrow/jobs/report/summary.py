"""The table of where each group has got to, as mean and spread over its seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regrow.base.wording import Rows
from regrow.jobs.report.groups import Group
from regrow.jobs.report.runs import Run
from regrow.runs.folder import newest_step
from regrow.runs.scores import Figure, is_score, mean_and_std

_RATE = "_per_second"


@dataclass(frozen=True)
class Row:
    group: Group
    counted: list[Run]
    """The group's finished runs. Only while it has none do the others count."""
    figures: dict[str, Figure]


def summarize(groups: Sequence[Group]) -> tuple[list[str], list[Row]]:
    """The columns, and a row for each group."""
    latest = {run: _latest(run) for group in groups for run in group.runs}
    known = {key: None for values in latest.values() for key in values}
    scores = [key for key in known if is_score(key) and key.startswith("val.")]
    rates = [key for key in known if key.endswith(_RATE)]
    wanted = ["step", *scores, "train.loss", "seconds", *rates, "memory", "device_memory", "nonzeros", "flops"]
    columns = [key for key in wanted if key in known]
    rows = []
    for group in groups:
        counted = [run for run in group.runs if run.result] or group.runs
        values = {key: [latest[run][key] for run in counted if key in latest[run]] for key in columns}
        rows.append(Row(group, counted, {key: mean_and_std(each) for key, each in values.items() if each}))
    return columns, rows


def spreadsheet(columns: Sequence[str], rows: Sequence[Row], settings: Sequence[str]) -> Rows:
    """The same with every digit, and with a column for each of these settings."""
    table: list[list[object]] = [["name", "runs", "finished"]]
    table[0] += [name for key in columns for name in (key, f"{key}.std")] + list(settings)
    for row in rows:
        cells: list[object] = [row.group.name, len(row.group.runs), sum(bool(run.result) for run in row.group.runs)]
        for figure in map(row.figures.get, columns):
            cells += (_whole_if_it_is(figure.mean), figure.std) if figure else (None, None)
        table.append([*cells, *map(row.group.setting, settings)])
    return table


def show_figure(key: str, figure: Figure) -> tuple[str, str]:
    """The mean and the spread as the page shows them."""
    if not math.isfinite(figure.mean):
        return "not finite", ""
    scale, unit = (2**-20, " MiB") if key.endswith("memory") else (1, "")
    mean, spread = figure.mean * scale, (figure.std or 0) * scale
    return _show(mean, 4) + unit, f"± {_show(spread, 2)}" if spread else ""


def _latest(run: Run) -> dict[str, float]:
    """The last known value of everything but the throughput, whose median says more."""
    read = {
        key: float(np.median(series[:, 2]) if key.endswith(_RATE) else series[-1, 2])
        for key, series in run.series.items()
    }
    return {"step": float(newest_step(run.path) or 0)} | read | run.result


def _show(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e8 else f"{value:.{digits}g}"


def _whole_if_it_is(value: float) -> float:
    return int(value) if value.is_integer() else value
