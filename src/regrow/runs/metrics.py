"""`metrics.jsonl`: one strict JSON object a line, in step order."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from regrow.runs.state_file import map_non_finite

METRICS = "metrics.jsonl"


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any reader takes: what is not finite becomes null."""
    return json.dumps(map_non_finite(lambda _: None, value), indent=indent) + "\n"


def append_record(run: Path, record: Mapping[str, Any]) -> None:
    """Nothing is held back in a buffer, so a reader sees the line at once and a killed run does not lose it."""
    with (run / METRICS).open("ab") as file:
        file.write(strict_json(record).encode())


def read_records(run: Path) -> Iterator[dict[str, Any]]:
    """The whole lines, one at a time. A crash may have torn the last."""
    return (record for record, _ in _records_and_ends(run / METRICS))


def drop_records_after(run: Path, step: int) -> None:
    """Cut off the lines of later steps, and a torn one. That needs no room on the disk."""
    path = run / METRICS
    length = max((end for record, end in _records_and_ends(path) if record["step"] <= step), default=0)
    if path.exists() and length < path.stat().st_size:
        os.truncate(path, length)


def _is_step(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _records_and_ends(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and _is_step(record.get("step")):
                yield record, file.tell()
