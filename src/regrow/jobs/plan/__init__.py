"""A dry run of a recipe: `regrow plan` and `regrow.plan`."""

import os
from collections.abc import Mapping
from typing import Any

from regrow.config.schema import Config
from regrow.tasks.recipes import resolve


def plan(
    config: Config | Mapping[str, Any] | str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What `train` would do with the same arguments, worked out in this process whatever the layout.

    It runs one micro-batch through the model, a block at a time. The run's folder is neither made nor changed.

    Returns:
        Plain JSON data: `out`, `start_step`, `finished`, `batch`, `blocks`, `split`, `recommended`, `shapes_only`,
        `cautions` and `config`.

    Raises:
        InputError: The run would be refused.
    """
    recipe = resolve(config, overrides)
    from regrow.jobs.plan.dry_run import plan_here  # a mistake in the recipe need not wait for PyTorch

    return plan_here(recipe)
