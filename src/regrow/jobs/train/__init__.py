"""Training a recipe: `regrow train` and `regrow.train`."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regrow.base.errors import InputError
from regrow.config.schema import Config
from regrow.distributed.launch.start import run_on_layout
from regrow.tasks.recipes import Recipe, resolve

if TYPE_CHECKING:
    from regrow.distributed.topology import Topology


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    stop_at: int | None = None,
    from_checkpoint: str | os.PathLike[str] | None = None,
    accept_changes: bool = False,
    each: str | os.PathLike[str] | None = None,
    data_only: bool = False,
    compile_only: bool = False,
) -> dict[str, Any]:
    """Train a run to its end, going on from its last checkpoint if its folder has one.

    Args:
        config: A built-in recipe's name, a YAML file, a mapping or a `Config`. In a mapping, `task` may be the function
            that makes the task.
        overrides: Settings to lay over it, by dotted key: `{"optimizer.lr": 0.01, "out": "runs/mine"}`.
        stop_at: Save and stop once this many steps are complete.
        from_checkpoint: A checkpoint, or a run, whose step, weights and optimiser state a new run goes on from.
        accept_changes: Resume although the data or your code has changed since the run was saved.
        each: A folder of checkpoints. Each becomes `model.pretrained` in a run of its own, under `out`, and the results
            come back as `runs`.
        data_only: Run the input pipeline alone, for an epoch or until `stop_at`, and return its throughput.
        compile_only: Compile the blocks into the cache, and train nothing.

    Returns:
        What `result.json` holds, with the run's folder as `out`, and `finished`, which is false after `stop_at`.

    Raises:
        InputError: The config, the data or the folder cannot be used.
        Interrupted: A signal stopped the run. The same call resumes it.
        RunError: The run could not go on.
    """
    if stop_at is not None and (not isinstance(stop_at, int) or stop_at < 0):
        raise InputError(f"--stop-at is {stop_at!r}; give a number of steps")
    if (from_checkpoint is not None) + (each is not None) + data_only + compile_only > 1:
        raise InputError("give only one of --from, --each, --data-only and --compile-only")
    source = None if from_checkpoint is None else Path(from_checkpoint).expanduser()

    def run(recipe: Recipe) -> dict[str, Any]:
        job = partial(_train, recipe, stop_at, source, accept_changes)
        if data_only or compile_only:
            job = partial(_load_only, recipe, stop_at) if data_only else partial(_compile_only, recipe)
        check = partial(_check, recipe, source, not (data_only or compile_only))
        return run_on_layout(job, recipe.config.layout, recipe.config.compute.threads, check)

    if each is None:
        return run(resolve(config, overrides))
    from regrow.jobs.train.each import train_each

    return train_each(Path(each), lambda more: resolve(config, {**(overrides or {}), **more}), run)


# These import their work only when they run: a process that just launches others need not load PyTorch.


def _check(recipe: Recipe, source: Path | None, writes_run: bool, alone: "Topology") -> None:
    from regrow.jobs.layout_check import check_training

    check_training(recipe, source, alone, writes_run=writes_run)


def _train(
    recipe: Recipe, stop_at: int | None, source: Path | None, accept_changes: bool, topology: "Topology"
) -> dict[str, Any]:
    from regrow.jobs.train.run import train_here

    return train_here(recipe, stop_at, source, accept_changes, topology)


def _load_only(recipe: Recipe, stop_at: int | None, topology: "Topology") -> dict[str, Any]:
    from regrow.jobs.train.data_only import load_only

    return load_only(recipe, stop_at, topology)


def _compile_only(recipe: Recipe, topology: "Topology") -> dict[str, Any]:
    from regrow.jobs.train.compile_only import compile_only

    return compile_only(recipe, topology)
