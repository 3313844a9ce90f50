"""Quiet runs of the real engine, and the times that they log."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import regrow
from regrow.runs.metrics import read_records

QUIET = {"log.level": "warning", "log.progress": False, "compute.device": "cpu", "checkpoint.enabled": False}
WARM_UP = 5


def train_quietly(recipe: Mapping[str, Any] | str, overrides: Mapping[str, Any]) -> dict:
    with tempfile.TemporaryDirectory() as out:
        return regrow.train(recipe, {**QUIET, **overrides, "out": out})


def step_seconds(recipe: Mapping[str, Any] | str, overrides: Mapping[str, Any], steps: int) -> list[float]:
    """How long each of `steps` steps takes after a warm-up, at the start of a long run."""
    with tempfile.TemporaryDirectory() as out:
        timing = {"out": out, "train.steps": 100_000, "log.every": 1, "eval.enabled": False}
        regrow.train(recipe, {**QUIET, **overrides, **timing}, stop_at=WARM_UP + steps)
        clock = {line["step"]: line["seconds"] for line in read_records(Path(out)) if "train" in line}
    return [clock[step + 1] - clock[step] for step in range(WARM_UP, WARM_UP + steps)]
