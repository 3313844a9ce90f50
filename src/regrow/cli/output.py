"""Results as JSON and as plain tables. Names come from users and their files, so none is read as markup."""

from collections.abc import Mapping
from typing import Any

from regrow.base.wording import Rows
from regrow.config.identity import value_text
from regrow.runs.metrics import strict_json


def as_json(result: Any, indent: int | None = 2) -> str:
    return strict_json(result, indent).removesuffix("\n")


def score_rows(sweep: Mapping[str, Any]) -> Rows:
    """A header, then a row for each checkpoint. Runs in one tree may have different metrics."""
    results = sweep["results"]
    names = list({name: None for result in results for name in result["val"]})
    marks = {"best": sweep["best"] if len(results) > 1 else None, "first at target": sweep.get("first_at_target")}
    rows = [
        [
            each["checkpoint"],
            each["step"],
            *(each["val"].get(name, "") for name in names),
            ", ".join(mark for mark, marked in marks.items() if marked and marked["checkpoint"] == each["checkpoint"]),
        ]
        for each in results
    ]
    rows += [[each["checkpoint"], *[""] * (1 + len(names)), "damaged"] for each in sweep["damaged"]]
    return [["checkpoint", "step", *names, "note"], *rows]


def prune_rows(pruned: Mapping[str, Any]) -> Rows:
    results = pruned["results"]
    names = list({name: None for each in results for name, score in each["val"].items() if isinstance(score, float)})
    rows = [
        [
            each["density"],
            *(each["val"].get(name, "") for name in names),
            each["nonzeros"],
            each["bytes"] / 1e6,
            each["latency_ms"],
            each["out"],
        ]
        for each in results
    ]
    return [["density", *names, "weights", "MB", "ms", "out"], *rows]


def sweep_rows(sweep: Mapping[str, Any], *, every_digit: bool) -> Rows:
    """A header, then a row for each combination. With `every_digit`, a mean and its spread have a column each."""
    results = sweep["results"]
    names = list({name: None for result in results for name in result["val"]})
    parts = ("", ".std") if every_digit else ("",)
    rows: list[list[Any]] = [[*results[0]["settings"], "runs", *(f"val.{n}{part}" for n in names for part in parts)]]
    for result in results:
        row = [_setting_cell(value, every_digit) for value in result["settings"].values()] + [len(result["runs"])]
        for name in names:
            score = result["val"].get(name, {})
            row += [score.get("mean"), score.get("std")] if every_digit else [_score_cell(score)]
        rows.append(row)
    return rows


def _setting_cell(value: Any, in_csv: bool) -> Any:
    if in_csv:
        return value if type(value) in (int, float) else value_text(value)
    return value_text(value).replace("\n", "\\n").replace("\t", "\\t")


def _score_cell(score: Mapping[str, Any]) -> str:
    if not score:
        return ""
    return f"{score['mean']:.5g}" + ("" if score["std"] is None else f" ± {score['std']:.2g}")


def comparison(result: Mapping[str, Any]) -> str:
    if result["same"]:
        return f"The same, bit for bit, at step {result['same_at']}."
    agreed = "" if result["same_at"] is None else f", after agreeing at step {result['same_at']}"
    lines = [f"They differ by step {result['step']}{agreed}."]
    if tensor := result["tensor"]:
        count = f"{tensor['tensors_differing']} of {tensor['tensors']} tensors differ"
        lines.append(f"At step {tensor['step']}, {count}. The first is {tensor['name']}: {tensor['difference']}.")
    return "\n".join([*lines, "Likely causes:", *(f"  {cause}" for cause in result["causes"])])
