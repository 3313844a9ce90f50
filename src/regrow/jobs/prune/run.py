"""The runs of a pruning, in turn."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.config.identity import recipe_hash
from regrow.distributed.launch.launchers import find_launcher
from regrow.distributed.launch.signals import interruptible
from regrow.jobs.evaluate import evaluate_recipe
from regrow.jobs.prune.recipe import Pruning, Source, dotted
from regrow.jobs.prune.tradeoff import costs, plot
from regrow.jobs.train import train
from regrow.runs import durable
from regrow.runs.folder import is_part_of_a_run, is_run
from regrow.tasks.recipes import resolve

PLOT = "tradeoff.svg"


def prune_to(
    path: str | os.PathLike[str],
    densities: Sequence[float],
    overrides: Mapping[str, Any],
    *,
    best: bool,
    trust_code: bool,
    accept_changes: bool,
) -> dict[str, Any]:
    """What `regrow.prune` returns, for densities that are checked and sorted from high to low."""
    given = dotted(overrides)
    source = Source.of(path, given, best=best, trust_code=trust_code)
    pruning = Pruning(source, given)
    base = pruning.base
    # Every mistake is found before anything trains.
    recipes = [pruning.settings(*pair) for pair in zip(densities, [source.density, *densities], strict=False)]
    name = recipe_hash(resolve(base, recipes[0]).config, source.path, *map(str, densities))
    folder = pruning.config.out or Path("runs", f"pruned-{name}")
    if len(densities) > 1 and (is_run(folder) or is_part_of_a_run(folder)):
        raise InputError(f"{folder} belongs to a run, and several densities need a folder; give another --out")
    outs = [str(folder / f"density-{density:.12g}" if len(densities) > 1 else folder) for density in densities]

    with interruptible():
        unscored: dict[str, Any] = {"results": [{"val": {}}], "metric": ""}
        # A single cut never holds the dense model, so neither do its score and its latency.
        holding, unpruned = not pruning.once, resolve(base, pruning.unpruned)
        scored = evaluate_recipe(unpruned, holding=holding) if pruning.is_scored else unscored
        results = [{"density": source.density, "out": source.path, "val": scored["results"][0]["val"]}]
        for density, settings, out in zip(densities, recipes, outs, strict=True):
            after = {"train.start_from": results[-1]["out"]} if len(results) > 1 else {}
            trained = train(base, settings | after | {"out": out}, accept_changes=accept_changes)
            results.append({"density": density, "out": out, "val": trained.get("val", {})})
        measured = costs([unpruned, *(resolve(base, pruning.result_of(out)) for out in outs)], holding=holding)
    results = [result | cost for result, cost in zip(results, measured, strict=True)]
    if (launcher := find_launcher()) is None or launcher.rank == 0:
        durable.write_text(folder / PLOT, plot(results, scored["metric"]))
    return {"out": str(folder), "results": results, "plot": str(folder / PLOT)}
