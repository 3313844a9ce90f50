"""A grid of ordinary runs: `regrow sweep` and `regrow.sweep`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from regrow.base.callback import Callback
from regrow.config.schema import Config
from regrow.jobs.sweep.grid import make_grid


def sweep(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    vary: Mapping[str, Iterable[Any]],
    overrides: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callback | type[Callback]] | Callback = (),
    accept_changes: bool = False,
) -> dict[str, Any]:
    """Train a run for each combination of values, one after another. The same call picks up where it stopped.

    Args:
        config: A recipe, as `train` takes it.
        vary: The values to try, by dotted key: `{"optimizer.lr": [0.1, 0.01], "seed": [0, 1, 2]}`.
        overrides: Settings for every run. `out` is the folder that holds the runs.
        callbacks: They listen to every run, and start each with the `state_dict` that they have now.
        accept_changes: Resume although the data or your code has changed since the runs were saved.

    Returns:
        `out`; `results`, with the `settings`, the finished `runs` and their pooled `val` for each combination but for
        the seed; and `failed`, with the `settings`, `out` and `error` of each run that failed.

    Raises:
        InputError: The settings of some run cannot be used. Nothing has been trained.
        Interrupted: A signal stopped the sweep.
    """
    folder, points = make_grid(config, vary, overrides or {})
    from regrow.jobs.sweep.run import run_grid  # a mistake in the grid need not wait for PyTorch

    listeners = [callbacks] if isinstance(callbacks, Callback | type) else list(callbacks)
    return run_grid(folder, points, listeners, accept_changes)
