"""Training a grid's runs in turn, and pooling their scores over the seeds."""

import copy
import gc
import json
import logging
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regrow.base.callback import Callback
from regrow.base.errors import InputError, Interrupted, RegrowError
from regrow.base.wording import printable
from regrow.config.identity import differences, recipe_of, settings_label
from regrow.config.loader import code_named
from regrow.distributed.launch.launchers import find_launcher
from regrow.jobs.sweep.grid import Grid, Point
from regrow.jobs.train import train
from regrow.jobs.train.each import in_turn
from regrow.runs.folder import RunFolder, is_part_of_a_run, is_run
from regrow.runs.scores import floats_in, is_score, mean_and_std
from regrow.runs.sweep_file import add_varied
from regrow.tasks.recipes import stored_config
from regrow.training.console import speaking

log = logging.getLogger("regrow")


def run_grid(grid: Grid, callbacks: Sequence[Callback | type[Callback]], accept_changes: bool) -> dict[str, Any]:
    _check_folder(grid)
    add_varied(grid.out, {point.name: point.unseeded for point in grid.points})
    given = [*callbacks, *(each for point in grid.points for each in point.recipe.objects.values())]
    listeners = {id(each): each for each in given if isinstance(each, Callback)}.values()
    states = [(listener, copy.deepcopy(listener.state_dict())) for listener in listeners]

    groups: dict[str, dict[str, Any]] = {}
    failed = []
    with in_turn(grid.points) as points:
        for number, point in enumerate(points, 1):
            group = groups.setdefault(
                json.dumps(point.unseeded, sort_keys=True), {"settings": point.unseeded, "runs": []}
            )
            out = grid.out / point.name
            _say(point, logging.INFO, f"Run {number} of {len(grid.points)}: {settings_label(point.settings)}")
            for listener, state in states:
                if state:
                    listener.load_state_dict(copy.deepcopy(state))
            try:
                result = train(
                    point.recipe.config, _overrides(point, out), callbacks=callbacks, accept_changes=accept_changes
                )
                group["runs"].append({"settings": point.settings} | result)
            except Interrupted:
                raise
            except (Exception, SystemExit) as error:
                is_ours = isinstance(error, RegrowError)
                reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
                failed.append({"settings": point.settings, "out": str(out), "error": reason})
                _say(point, logging.ERROR, f"{out} failed: {reason if is_ours else traceback.format_exc().rstrip()}")
            gc.collect()  # frees the run's model, and the connections that its peers may be waiting on
    results = [group | {"val": _pooled(group["runs"])} for group in groups.values()]
    return {"out": str(grid.out), "results": results, "failed": failed}


def _check_folder(grid: Grid) -> None:
    """Refuse a folder that is a run's, or whose runs were trained with other settings than this sweep's."""
    if grid.out.is_file() or is_run(grid.out) or is_part_of_a_run(grid.out):
        raise InputError(f"{grid.out} is a file or belongs to a run, and a sweep needs a folder; give another --out")
    for point in grid.points:
        try:
            plain = RunFolder(grid.out / point.name).stored_config()
            stored = stored_config(plain, trust_code=True) if plain else None  # it is compared, never run
        except InputError:  # that run will fail, and say why
            continue
        config = point.recipe.config
        if stored and config.seed == "random":
            config = config.model_copy(update={"seed": stored.seed})
        if stored and (changed := differences(recipe_of(stored), recipe_of(config))):
            raise InputError(
                f"{grid.out} is a sweep of another recipe (its own value first: {'; '.join(changed[:8])}); "
                "give another --out"
            )


def _overrides(point: Point, out: Path) -> dict[str, Any]:
    """The run's folder, and the functions and callbacks for which its checked config has only names."""
    config, objects = point.recipe.config, point.recipe.objects
    code = {key: objects[name] for key, name in code_named(config).items() if name in objects}
    return {**code, "callbacks": [objects.get(name, name) for name in config.callbacks], "out": out}


def _say(point: Point, level: int, message: str) -> None:
    """Under a launcher only rank 0 logs progress, and every process logs its own failure."""
    launcher = find_launcher()
    with speaking(point.recipe.config.log, aloud=launcher is None or launcher.rank == 0):
        log.log(level, "%s", printable(message))


def _pooled(runs: Sequence[dict[str, Any]]) -> dict[str, dict[str, float | None]]:
    scores = [floats_in(run.get("val", {})) for run in runs]
    names = {name: None for each in scores for name in each if is_score(f"val.{name}")}
    return {name: mean_and_std([each[name] for each in scores if name in each])._asdict() for name in names}
