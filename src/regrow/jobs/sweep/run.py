"""Training a grid's runs in turn, and pooling their scores over the seeds."""

import gc
import json
import logging
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError, Interrupted, RegrowError
from regrow.base.wording import printable
from regrow.config.identity import settings_label
from regrow.distributed.launch.launchers import find_launcher
from regrow.distributed.launch.signals import interruptible
from regrow.jobs.sweep.grid import Point
from regrow.jobs.train import launch
from regrow.jobs.train.each import in_turn
from regrow.jobs.train.start import recipe_changes
from regrow.runs.folder import RunFolder, is_part_of_a_run, is_run
from regrow.runs.scores import floats_in, is_score, mean_and_std
from regrow.runs.sweep_file import add_varied
from regrow.tasks.recipes import stored_config
from regrow.training.console import speaking

log = logging.getLogger("regrow")


def run_grid(
    folder: Path, points: Sequence[Point], callbacks: Sequence[object], accept_changes: bool
) -> dict[str, Any]:
    _check_folder(folder, points)
    add_varied(folder, {point.name: point.unseeded for point in points})
    shared = [*callbacks, *(each for point in points for each in point.recipe.objects.values())]

    groups: dict[str, dict[str, Any]] = {}
    failed = []
    with interruptible():
        for number, point in enumerate(in_turn(points, shared), 1):
            key, out = json.dumps(point.unseeded, sort_keys=True), folder / point.name
            group = groups.setdefault(key, {"settings": point.unseeded, "runs": []})
            recipe = replace(point.recipe, config=point.recipe.config.model_copy(update={"out": out}))
            _say(point, logging.INFO, f"Run {number} of {len(points)}: {settings_label(point.settings)}")
            try:
                result = launch("run", recipe, callbacks=callbacks, accept_changes=accept_changes)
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
    return {"out": str(folder), "results": results, "failed": failed}


def _check_folder(folder: Path, points: Sequence[Point]) -> None:
    """Refuse a folder that is a run's, or whose runs were trained with other settings than this sweep's."""
    if folder.is_file() or is_run(folder) or is_part_of_a_run(folder):
        raise InputError(f"{folder} is a file or belongs to a run, and a sweep needs a folder; give another --out")
    for point in points:
        try:
            plain = RunFolder(folder / point.name).stored_config()
            stored = stored_config(plain, trust_code=True) if plain else None  # it is compared, never run
        except InputError:  # that run will fail, and say why
            continue
        if changed := "; ".join(recipe_changes(stored, point.recipe.config)):
            raise InputError(
                f"{folder} is a sweep of another recipe (its own value first: {changed}); give another --out"
            )


def _say(point: Point, level: int, message: str) -> None:
    """Under a launcher only rank 0 logs progress, and every process logs its own failure."""
    launcher = find_launcher()
    with speaking(point.recipe.config.log, aloud=launcher is None or launcher.rank == 0):
        log.log(level, "%s", printable(message))


def _pooled(runs: Sequence[dict[str, Any]]) -> dict[str, dict[str, float | None]]:
    scores = [floats_in(run.get("val", {})) for run in runs]
    names = {name: None for each in scores for name in each if is_score(f"val.{name}")}
    return {name: mean_and_std([each[name] for each in scores if name in each])._asdict() for name in names}
