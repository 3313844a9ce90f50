"""`sweep.json`: for each run in a sweep's folder, the settings besides the seed that were varied to get it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.runs.durable import write_text

SWEEP = "sweep.json"
_KEY = "regrow_sweep"


def read_varied(folder: Path) -> dict[str, dict[str, Any]]:
    """By the name of the run's folder. It is empty if regrow has written no such file there."""
    try:
        return {name: dict(settings) for name, settings in json.loads((folder / SWEEP).read_bytes())[_KEY].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def add_varied(folder: Path, varied: Mapping[str, Mapping[str, Any]]) -> None:
    """The runs of earlier grids in the folder stay listed."""
    exists, before = (folder / SWEEP).exists(), read_varied(folder)
    if exists and not before:
        raise InputError(f"{folder / SWEEP} is not a file that regrow wrote; move it, or give another --out")
    write_text(folder / SWEEP, json.dumps({_KEY: {**before, **varied}}, indent=1) + "\n")
