"""From a trained model to sparse ones: `regrow prune` and `regrow.prune`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from regrow.base.errors import InputError

_MOST_DENSITIES = 50


def prune(
    path: str | os.PathLike[str],
    density: float | Sequence[float],
    overrides: Mapping[str, Any] | None = None,
    *,
    best: bool = False,
    trust_code: bool = False,
    accept_changes: bool = False,
) -> dict[str, Any]:
    """Prune a trained model gradually, while it learns from its unpruned self. The same call resumes.

    Args:
        path: A run, a checkpoint, or a transformers model by name or folder, which needs `task` and `data.path`.
        density: The share of weights to keep. Each of several starts from the one above it, in a run of its own.
        overrides: Settings to lay over the pruning recipe, by dotted key. With `train.steps` 0 it cuts only once.
        best: Start from the run's best checkpoint, and not its last.
        trust_code: Allow the run to name Python code, which is then run.
        accept_changes: Resume although the data or your code has changed.

    Returns:
        `results`, the unpruned model first, each with its `density`, `out`, `val`, `nonzeros`, `bytes` and
        `latency_ms`; the `out` folder; and the `plot` of the scores against size and latency.
    """
    densities = list(density) if isinstance(density, Iterable) and not isinstance(density, str) else [density]
    for each in densities:
        if isinstance(each, bool) or not isinstance(each, Real) or not 0 < float(each) < 1:
            raise InputError(f"--density is {each!r}; give a fraction below 1, such as 0.1 for 90% sparse")
    if not 0 < len(densities) <= _MOST_DENSITIES:
        raise InputError(f"give from 1 to {_MOST_DENSITIES} densities")
    from regrow.jobs.prune.run import prune_to

    falling = sorted(set(map(float, densities)), reverse=True)
    return prune_to(path, falling, overrides or {}, best=best, trust_code=trust_code, accept_changes=accept_changes)
