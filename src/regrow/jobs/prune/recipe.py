"""The pruning recipe: the source's own, fitted to recovering from cuts, under the user's settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.base.task import Task
from regrow.config.schema import Config
from regrow.config.yaml_reader import Bare, parse
from regrow.data.batches import training_batches
from regrow.runs.checkpoint import read_trained, refuse_shipped
from regrow.sparse.pattern import BlockSize
from regrow.sparse.stored import read_description
from regrow.tasks.building import deferred_task_of, is_saved, with_fixed_seed
from regrow.tasks.recipes import for_another_job, resolve, stored_config
from regrow.tasks.registry import spec_of
from regrow.training.console import speaking

Settings = dict[str, Any]

_START_DENSITY = 0.4  # down to here a trained model loses little, and a sparse step is already quicker than a dense one
_LEAST_STEPS = 1000  # a model recovers from a cut by steps, and not by epochs
_LEAST_STEPS_ON_NEW_TEXTS = 6000  # they never repeat, so a student goes on gaining from them
_MOST_RATE = 2e-3
# The density is uniform. A transformer's layers differ in scale, and one threshold would leave some of them empty.
_GRADUAL = {"method": "static", "prune_until": 0.5, "every": "1%", "init": "magnitude"}
_ONCE = {"method": "static", "init": "sparsegpt"}
_ONLY_FOR_PRUNED = ("sparsity", "distill", "model.keep_layers", "eval.patience")


@dataclass(frozen=True)
class Source:
    """The model to start from, and the recipe that it was trained with, or else its task's usual one."""

    path: str
    recipe: Settings
    density: float = 1
    block: BlockSize | None = None
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: str | os.PathLike[str], overrides: Settings, *, best: bool, trust_code: bool) -> Self:
        refuse_shipped(Path(path))
        if not is_saved(path):
            if best or not (task := overrides.get("task")):
                raise InputError(
                    f"{path} is no run or checkpoint; give one, or a transformers model with --task and --data.path"
                )
            return cls(os.fspath(path), {"task": task, **(spec_of(task).fine_tuning if isinstance(task, str) else {})})
        checkpoint = read_trained(Path(path), best=best)
        left_out = ("sparsity", "distill", "checkpoint", "callbacks")
        recipe = {key: value for key, value in for_another_job(checkpoint.config).items() if key not in left_out}
        recipe["train"] = {**recipe["train"], "start_from": None}
        recipe["eval"] = {key: value for key, value in recipe["eval"].items() if key in ("metric", "better", "micro")}
        # Where the caller gives the task, the run's own is not imported.
        stored_config(recipe, trust_code=trust_code or ("task" in overrides and ":" not in recipe["optimizer"]["name"]))
        layers = [read_description(*each) for each in checkpoint.sparse.items()]
        kept, whole = sum(count for _, count in layers), sum(grid.size for grid, _ in layers)
        return cls(
            str(Path(checkpoint.path or path).absolute()),
            recipe,
            float(f"{kept / whole:.3g}") if layers else 1,
            layers[0][0].block if layers else None,
            tuple((checkpoint.config.get("sparsity") or {}).get("exclude", ())),
        )


class Pruning:
    """`base` is the recipe of every run. The methods give the settings to lay over it."""

    def __init__(self, source: Source, overrides: Settings) -> None:
        self.source, self.overrides = source, overrides
        self.shared = {key: value for key, value in overrides.items() if not _is_among(key, *_ONLY_FOR_PRUNED)}
        self.unpruned = self.shared | {"train.start_from" if is_saved(source.path) else "model.pretrained": source.path}
        recipe = resolve(source.recipe, self.unpruned)
        self.config = recipe.config
        self.once = self._sets("train.steps") and self.config.train.steps == 0
        if self._sets("sparsity.density"):
            raise InputError("sparsity.density is what --density gives; leave it out")
        if not self.config.checkpoint.enabled:
            raise InputError("a pruned model is kept as a checkpoint; leave out checkpoint.enabled")

        config, threads = with_fixed_seed(self.config), torch.get_num_threads()
        with speaking(config.log, aloud=False), keeping_generators():
            task = deferred_task_of(config, None, recipe.objects)
            self.base = source.recipe if self.once else _fitted(source.recipe, task, config)
            self.distilling = {} if self.once else spec_of(config.task).distilling(task)
        torch.set_num_threads(threads)
        self.is_scored = task.val is not None

    def settings(self, density: float, before: float) -> Settings:
        """For a run that prunes to `density` from a model of the density `before`."""
        source, optimizer = self.source, self.config.optimizer
        if density >= before:
            raise InputError(f"{source.path} has the density {before:g} already; give a lower --density")
        start = before if before < 1 else min(max(_START_DENSITY, 2 * density), 1.0)
        sparsity: Settings = {"density": density, "block": source.block or 1, "exclude": source.exclude}
        sparsity |= _ONCE if self.once else _GRADUAL | {"start_density": start}
        own = {f"sparsity.{key}": value for key, value in sparsity.items()} | self._start()
        if not self.once:
            own["distill.teacher"] = source.path
            # Adam moves each weight by about its rate, so a layer with a tenth of them needs ten times that.
            if (
                optimizer.name in ("adam", "adamw")
                and optimizer.lr < _MOST_RATE
                and not self.config.schedule.per_sample
            ):
                own["optimizer.lr"] = float(f"{min(optimizer.lr * source.density / density, _MOST_RATE):.3g}")
        chosen = resolve(self.base, own | self.overrides).config
        if chosen.sparsity is None:
            raise InputError("a model cannot be pruned without sparsity; leave that setting out")
        if source.block and chosen.sparsity.block != source.block:
            raise InputError(f"{source.path} has blocks of {source.block}, which stay; leave out sparsity.block")
        if chosen.distill and not (chosen.distill.labels or self._sets("distill.augment")):
            own |= {f"distill.{key}": value for key, value in self.distilling.items()}
        takes_new_texts = chosen.distill and own.get("distill.augment", chosen.distill.augment)
        if takes_new_texts and not (self._sets("train.steps") or self._sets("train.epochs")):
            own["train.steps"] = max(self.base["train"]["steps"], _LEAST_STEPS_ON_NEW_TEXTS)
        return own | self.overrides

    def result_of(self, run: str) -> Settings:
        """For loading a pruned model."""
        own = {key: value for key, value in self.overrides.items() if _is_among(key, "model.keep_layers")}
        return self._start() | self.shared | own | {"train.start_from": run}

    def _start(self) -> Settings:
        """A model of fewer layers is cut from the pretrained one, where a run's own is loaded as it is."""
        path = self.source.path
        if is_saved(path) and not self._sets("model.keep_layers"):
            return {"train.start_from": path}
        keeps_head = is_saved(path) and hasattr(self.config.model, "keep_head")
        return {"model.pretrained": path} | ({"model.keep_head": True} if keeps_head else {})

    def _sets(self, name: str) -> bool:
        return any(_is_among(key, name) for key in self.overrides)


def dotted(overrides: Mapping[str, Any]) -> Settings:
    """With each section taken apart into its settings, however it was written."""
    flat: Settings = {}
    for key, value in overrides.items():
        if isinstance(value, Bare) and value.lstrip().startswith("{") and "." not in key:
            value = parse(value, f"--{key}")
        is_section = isinstance(value, Mapping) and "." not in key
        flat |= {type(key)(f"{key}.{name}"): part for name, part in value.items()} if is_section else {key: value}
    return flat


def _is_among(key: str, *names: str) -> bool:
    return any(f"{key.replace('-', '_')}.".startswith(f"{name}.") for name in names)


def _fitted(recipe: Settings, task: Task, config: Config) -> Settings:
    """The recipe with a length and a schedule of its own.

    Only embedding tables are frozen, unless an output layer shares them: they are never cut, and their gradients would
    take a quarter of a sparse step.
    """
    usual = resolve(recipe).config
    steps = usual.train.total_steps(training_batches(task, config)[1].steps_per_epoch)
    modules = dict(task.model.named_modules())
    others = {p for each in modules.values() if not isinstance(each, nn.Embedding) for p in each.parameters(False)}
    tables = [name for name, each in modules.items() if isinstance(each, nn.Embedding) and each.weight not in others]
    changes: dict[str, Settings] = {
        "train": {"epochs": None, "steps": max(steps, _LEAST_STEPS)},
        "optimizer": {"freeze": tables},
        "eval": {"every": "25%"} if task.val is not None else {},
    }
    schedule = {"name": "polynomial", "warmup": "10%", "per_sample": usual.schedule.per_sample}
    return recipe | {name: {**recipe.get(name, {}), **part} for name, part in changes.items()} | {"schedule": schedule}
