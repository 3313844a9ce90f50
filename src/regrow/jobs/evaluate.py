"""Scoring checkpoints on their validation data: `regrow eval` and `regrow.evaluate`."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from regrow.jobs.recipes import resolve
from regrow.parallel.launch import run_on_layout

_OWN_SECTIONS = ("layout", "compute", "log")


def evaluate(
    path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False
) -> dict[str, Any]:
    """Score a checkpoint, each checkpoint of a run, or each of a tree of runs.

    Args:
        path: The checkpoint, run or tree.
        overrides: Settings to lay over each checkpoint's own, by dotted key: `{"layout.replicas": 2}`. The layout that
            it was trained on plays no part.
        trust_code: Allow a checkpoint to name Python code, which is then run.

    Returns:
        `{"results": [{"checkpoint": ..., "step": ..., "val": {...}}, ...]}`, run by run and in step order.
    """
    overrides = dict(overrides or {})
    # The processes start before any checkpoint is read, since only one of them may have it. Any task will do here.
    own = {key: value for key, value in overrides.items() if key.partition(".")[0] in _OWN_SECTIONS}
    given = resolve({"task": "any:task"}, own).config
    job = partial(_in_each_process, Path(path).expanduser(), overrides, given, trust_code)
    return run_on_layout(job, given.layout, given.compute.threads)


def _in_each_process(*arguments: Any) -> dict[str, Any]:
    from regrow.jobs.scoring import evaluate_here  # a process that only launches others need not load PyTorch

    return evaluate_here(*arguments)
