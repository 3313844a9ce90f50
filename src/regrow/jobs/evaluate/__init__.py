"""Scoring checkpoints on their validation data: `regrow eval` and `regrow.evaluate`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.config.layers import built_in_recipes
from regrow.config.layout import LayoutSection
from regrow.config.schema import Config
from regrow.distributed.launch.start import lazily, run_on_layout
from regrow.tasks.recipes import Recipe, resolve

_OWN_SECTIONS = ("layout", "compute", "log")


@dataclass(frozen=True)
class Request:
    """What each process of an evaluation is told. `given` holds the layout and the logging."""

    source: Path | Recipe
    overrides: Mapping[str, Any]
    given: Config
    trust_code: bool
    pooled: bool
    best: bool
    to: str | os.PathLike[str] | None
    holding: bool = True
    """Without it, a recipe's model has only one block in memory at a time, if its weights can be deferred."""


def evaluate(
    path: str | os.PathLike[str] | Config | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    best: bool = False,
    pool: int = 1,
    to: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Score a checkpoint, each checkpoint of a run or a tree of runs, a shipped folder, or a recipe's pretrained model.

    Args:
        path: The checkpoint, run, tree or folder; or a recipe, in any form that `train` takes.
        overrides: Settings to lay over each checkpoint's own, by dotted key: `{"layout.replicas": 2}`. The layout that
            it was trained on plays no part.
        best: Score only the checkpoint that each run names as its best.
        pool: How many processes score checkpoints side by side, each on its own.
        to: A file to write the result to, as JSON. It is replaced only if regrow wrote it.
        trust_code: Allow a checkpoint to name Python code, which is then run.

    Returns:
        `results`, run by run and in step order, each with its `checkpoint`, `step`, `epoch` and `val`; the `damaged`
        checkpoints; the `best` result by `metric`; and with `eval.target`, the `first_at_target` and the `score`.
    """
    overrides = dict(overrides or {})
    source: Path | Recipe
    if isinstance(path, str | os.PathLike) and not _is_recipe(path):
        # The processes start before any checkpoint is read, since only one of them may have it. Any task will do here.
        own = {key: value for key, value in overrides.items() if key.partition(".")[0] in _OWN_SECTIONS}
        source, given = Path(path).expanduser(), resolve({"task": "any:task"}, own).config
    elif best:
        raise InputError("--best chooses among a run's checkpoints, and a recipe has none; give the run's folder")
    else:
        source = resolve(path, overrides)
        given = source.config
    layout = given.layout
    if pool < 1:
        raise InputError(f"--pool is {pool}; give a number of processes")
    if pool > 1 and isinstance(source, Path):
        if (layout.replicas or 1) * layout.stage_count > 1:
            raise InputError("a pool gives each checkpoint one process; leave out --pool, or replicas and stages")
        layout = layout.model_copy(update={"replicas": pool})
    return _launch(Request(source, overrides, given, trust_code, layout is not given.layout, best, to), layout)


def evaluate_recipe(recipe: Recipe, *, holding: bool) -> dict[str, Any]:
    """Score the model that a recipe starts from."""
    request = Request(recipe, {}, recipe.config, trust_code=False, pooled=False, best=False, to=None, holding=holding)
    return _launch(request, recipe.config.layout)


def _launch(request: Request, layout: LayoutSection) -> dict[str, Any]:
    job, check = (lazily(f"regrow.jobs.evaluate.scoring:{name}", request) for name in ("evaluate_here", "check_layout"))
    return run_on_layout(job, layout, request.given.compute.threads, check)


def _is_recipe(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml") or (path in built_in_recipes() and not Path(path).is_dir())
