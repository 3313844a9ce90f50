"""Training a recipe: `regrow train` and `regrow.train`."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regrow.base.errors import InputError
from regrow.config.schema import Config
from regrow.jobs.recipes import Recipe, resolve
from regrow.parallel.launch import run_on_layout

if TYPE_CHECKING:
    from regrow.parallel.topology import Topology


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    stop_at: int | None = None,
    from_checkpoint: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Train a run to its end, going on from its last checkpoint if its folder has one.

    Args:
        config: A built-in recipe's name, a YAML file, a mapping or a `Config`. In a mapping, `task` may be the function
            that makes the task.
        overrides: Settings to lay over it, by dotted key: `{"optimizer.lr": 0.01, "out": "runs/mine"}`.
        stop_at: Save and stop once this many steps are complete.
        from_checkpoint: A checkpoint, or a run, whose step, weights and optimiser state a new run goes on from.

    Returns:
        What `result.json` holds, with the run's folder as `out`, and `finished`, which is false after `stop_at`.

    Raises:
        InputError: The config, the data or the folder cannot be used.
        Interrupted: A signal stopped the run. The same call resumes it.
        RunError: The run could not go on.
    """
    if stop_at is not None and (not isinstance(stop_at, int) or stop_at < 0):
        raise InputError(f"--stop-at is {stop_at!r}; give a number of steps")
    recipe = resolve(config, overrides)
    source = None if from_checkpoint is None else Path(from_checkpoint).expanduser()
    job = partial(_in_each_process, recipe, stop_at, source)
    return run_on_layout(job, recipe.config.layout, recipe.config.compute.threads)


def _in_each_process(recipe: Recipe, stop_at: int | None, source: Path | None, topology: "Topology") -> dict[str, Any]:
    from regrow.jobs.training import train_here  # a process that only launches others need not load PyTorch

    return train_here(recipe, stop_at, source, topology)
