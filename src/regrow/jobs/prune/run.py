"""The pruning recipe, and its runs in turn."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.config.identity import recipe_hash
from regrow.config.schema import Config
from regrow.data.batches import training_batches
from regrow.distributed.launch.launchers import find_launcher
from regrow.distributed.launch.signals import interruptible
from regrow.jobs.evaluate import evaluate
from regrow.jobs.prune.tradeoff import costs, plot
from regrow.jobs.train import train
from regrow.runs import durable
from regrow.runs.checkpoint import read_trained, refuse_shipped
from regrow.runs.folder import is_part_of_a_run, is_run
from regrow.tasks.building import is_saved, task_of, with_fixed_seed
from regrow.tasks.recipes import Recipe, for_another_job, resolve, stored_config
from regrow.tasks.registry import spec_of
from regrow.training.console import speaking

PLOT = "tradeoff.svg"
_START_DENSITY = 0.4  # down to here a trained model loses little, and a sparse step is already quicker than a dense one
_LEAST_STEPS = 1000
_MOST_RATE = 2e-3
# The density is uniform. A transformer's layers differ in scale, and one threshold would leave some of them empty.
_GRADUAL = {"method": "static", "prune_until": 0.5, "every": "1%", "init": "magnitude"}
_ONCE = {"method": "static", "init": "sparsegpt"}


def prune_to(
    path: str | os.PathLike[str], densities: Sequence[float], overrides: dict[str, Any], *, best: bool, trust_code: bool
) -> dict[str, Any]:
    """What `regrow.prune` returns, for densities that are checked and sorted from high to low."""
    source, base = _source(path, overrides, best=best, trust_code=trust_code)
    given = resolve(base, overrides).config
    if given.sparsity and given.sparsity.density:
        raise InputError("sparsity.density is what --density gives; leave it out")
    # A model of fewer layers is cut from the pretrained one, where a run's own is loaded as it is.
    as_it_is = is_saved(source) and not _sets(overrides, "keep_layers")
    start = {"train.start_from" if as_it_is else "model.pretrained": source}
    whole = {"train.start_from": source} if is_saved(source) else {"model.pretrained": source}
    folder = given.out or Path("runs", f"pruned-{recipe_hash(given, source, *map(str, densities[:1]))}")
    if len(densities) > 1 and (is_run(folder) or is_part_of_a_run(folder)):
        raise InputError(f"{folder} belongs to a run, and several densities need a folder; give another --out")

    kept = {key: value for key, value in overrides.items() if key.partition(".")[0] not in ("sparsity", "distill")}
    unpruned, once = _without(kept, "keep_layers") | whole, given.train.steps == 0
    base = base if once else _fitted(base, resolve(base, unpruned), resolve(base).config)
    steps: list[dict[str, Any]] = []
    recipes = []
    for density, before in zip(densities, [None, *densities], strict=False):
        out = folder / f"density-{density:.12g}" if len(densities) > 1 else folder
        after = {"train.start_from": steps[-1]["out"]} if steps else {}
        method = _method(density, before, source, once=once) | ({} if once else _rate(density, given))
        steps.append({"density": density, "out": str(out)})
        recipes.append({**method, **start, **overrides, **after, "out": str(out)})
        resolve(base, recipes[-1])  # every mistake is found before anything trains

    with interruptible():
        scored = evaluate(base, unpruned)
        results = [{"density": 1, "out": source, "val": scored["results"][0]["val"]}]
        for step, settings in zip(steps, recipes, strict=True):
            results.append(step | {"val": train(base, settings).get("val", {})})
        loaded = [unpruned, *({**start, **kept, "train.start_from": step["out"]} for step in steps)]
        measured = costs([resolve(base, settings) for settings in loaded])
    results = [result | cost for result, cost in zip(results, measured, strict=True)]
    if (launcher := find_launcher()) is None or launcher.rank == 0:
        durable.write_text(folder / PLOT, plot(results, scored["metric"]))
    return {"out": str(folder), "results": results, "plot": str(folder / PLOT)}


def _source(
    path: str | os.PathLike[str], overrides: Mapping[str, Any], *, best: bool, trust_code: bool
) -> tuple[str, dict[str, Any]]:
    """The model to start from, and the recipe that it was trained with, or else its task's usual one."""
    refuse_shipped(Path(path))
    if not is_saved(path):
        if best or not overrides.get("task"):
            raise InputError(
                f"{path} is no run or checkpoint; give one, or a transformers model with --task and --data.path"
            )
        task = overrides["task"]
        return os.fspath(path), {"task": task, **(spec_of(task).fine_tuning if isinstance(task, str) else {})}
    checkpoint = read_trained(Path(path), best=best)
    left_out = ("sparsity", "distill", "checkpoint", "callbacks")
    base = {key: value for key, value in for_another_job(checkpoint.config).items() if key not in left_out}
    base["train"] = {**base["train"], "start_from": None}
    base["eval"] = {key: value for key, value in base["eval"].items() if key in ("metric", "better", "micro")}
    # Where the caller gives the task, the run's own is not imported.
    stored_config(base, trust_code=trust_code or ("task" in overrides and ":" not in base["optimizer"]["name"]))
    return str(Path(checkpoint.path or path).absolute()), base


def _fitted(base: Mapping[str, Any], unpruned: Recipe, usual: Config) -> dict[str, Any]:
    """The recipe with what follows from the model and its data.

    A short one is stretched, since a model recovers from a cut by steps and not by epochs. Embedding tables are frozen
    unless an output layer shares them: they are never cut, and their gradients would take a quarter of a sparse step.
    """
    config, threads = with_fixed_seed(unpruned.config), torch.get_num_threads()
    with speaking(config.log, aloud=False), keeping_generators():
        task = task_of(config, None, unpruned.objects)
        steps = usual.train.total_steps(training_batches(task, config)[1].steps_per_epoch)
    torch.set_num_threads(threads)
    modules = dict(task.model.named_modules())
    others = {p for each in modules.values() if not isinstance(each, nn.Embedding) for p in each.parameters(False)}
    tables = [name for name, each in modules.items() if isinstance(each, nn.Embedding) and each.weight not in others]
    changes: dict[str, dict[str, Any]] = {
        "train": {"epochs": None, "steps": max(steps, _LEAST_STEPS)},
        "optimizer": {"freeze": [*usual.optimizer.freeze, *tables]},
        "eval": {"every": "25%"},
    }
    return {**base, **{name: {**base.get(name, {}), **section} for name, section in changes.items()}}


def _method(density: float, before: float | None, teacher: str, *, once: bool) -> dict[str, Any]:
    """The settings that prune to `density`, from the model of density `before` if there is one."""
    start = before or min(max(_START_DENSITY, 2 * density), 1.0)
    sparsity = {"density": density} | (_ONCE if once else _GRADUAL | {"start_density": start})
    return {f"sparsity.{key}": value for key, value in sparsity.items()} | (
        {} if once else {"distill.teacher": teacher}
    )


def _rate(density: float, given: Config) -> dict[str, float]:
    """Adam moves each weight by about its rate, so a layer with a tenth of them needs ten times that to move as far."""
    rate = given.optimizer.lr
    is_adam = given.optimizer.name in ("adam", "adamw")
    return {"optimizer.lr": float(f"{min(rate / density, _MOST_RATE):.3g}")} if is_adam and rate < _MOST_RATE else {}


def _sets(overrides: Mapping[str, Any], key: str) -> bool:
    return _without(overrides, key) != overrides


def _without(overrides: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Without one key of the `model` section, however it was written."""
    kept = {name: value for name, value in overrides.items() if name.replace("-", "_") != f"model.{key}"}
    if isinstance(section := kept.get("model"), Mapping):
        kept["model"] = {name: value for name, value in section.items() if name != key}
    return kept
