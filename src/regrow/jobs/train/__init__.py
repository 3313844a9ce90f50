"""Training a recipe: `regrow train` and `regrow.train`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from regrow.base.callback import Callback
from regrow.base.errors import InputError
from regrow.config.schema import Config
from regrow.distributed.launch.start import lazily, run_on_layout
from regrow.tasks.recipes import Recipe, resolve


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callback | type[Callback]] | Callback = (),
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
        callbacks: They are called after those that the recipe names. With several processes, each gets a copy.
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
    listeners = [callbacks] if isinstance(callbacks, Callback | type) else list(callbacks)

    def run(recipe: Recipe) -> dict[str, Any]:
        if data_only:
            return launch("load_only", recipe, stop_at=stop_at)
        if compile_only:
            return launch("compile_only", recipe)
        return launch("run", recipe, callbacks=listeners, accept_changes=accept_changes, stop_at=stop_at, source=source)

    if each is None:
        return run(resolve(config, overrides))
    from regrow.jobs.train.each import train_each

    return train_each(Path(each), lambda more: resolve(config, {**(overrides or {}), **more}), run, listeners)


def launch(job: str, recipe: Recipe, **options: Any) -> dict[str, Any]:
    """Call the function `job` of run.py in each process of the recipe's layout."""
    work = lazily(f"regrow.jobs.train.run:{job}", recipe, **options)
    check = lazily("regrow.jobs.train.run:check_layout", recipe, source=options.get("source"), writes_run=job == "run")
    return run_on_layout(work, recipe.config.layout, recipe.config.compute.threads, check)
