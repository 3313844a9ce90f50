"""An evaluation as each of its processes goes through it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from regrow.base.deferred import deferring
from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.base.task import Task
from regrow.base.wording import listed
from regrow.config.schema import Config
from regrow.data.batches import Batches
from regrow.data.fingerprint import fingerprint
from regrow.distributed.launch.cores import advice
from regrow.distributed.topology import Topology, require_agreement
from regrow.distributed.writer import Writer
from regrow.jobs.evaluate import Request
from regrow.model.network import prepare
from regrow.runs import durable
from regrow.runs.checkpoint import Checkpoint, find_checkpoints, find_folders, read_trained
from regrow.runs.folder import is_run
from regrow.runs.metrics import strict_json
from regrow.runs.outputs import destination
from regrow.runs.shipped import is_shipped, read_model
from regrow.runs.state_file import Damaged
from regrow.serving.loading import trained_task
from regrow.serving.scoring import micro_batches, score
from regrow.sparse.stored import Descriptions
from regrow.tasks.building import deferred_task_of, task_of_checkpoint, with_fixed_seed
from regrow.tasks.recipes import Objects, Recipe, for_another_job, stored_config
from regrow.tasks.registry import spec_of
from regrow.training.console import speaking
from regrow.training.device import computing, require_gpus
from regrow.training.evaluation import evaluate, require_validation, validation_batches
from regrow.training.goal import Goal
from regrow.training.machine import returning_freed_memory
from regrow.training.ownership import assign_ownership
from regrow.training.pipeline import Pipeline
from regrow.training.state import load_weights, require_fit

Outcome = tuple[dict[str, Any], Goal | None]
"""A checkpoint's result and what it is judged by, or how it is damaged and None."""

log = logging.getLogger("regrow")


def evaluate_here(request: Request, topology: Topology) -> dict[str, Any]:
    source, to, world = request.source, request.to, topology.world
    writer = Writer.elect(world, isinstance(source, Path) and source.exists())
    with speaking(request.given.log, aloud=writer.here), keeping_generators(), torch.enable_grad():
        file = None if to is None else Path(writer.broadcast(lambda: str(destination(to, ".json"))))
        if isinstance(source, Recipe):
            outcomes = [_score_pretrained(source, topology, holding=request.holding)]
        elif writer.broadcast(lambda: is_shipped(source)):
            outcomes = [writer.broadcast(partial(_score_shipped, source, request))]
        else:
            folders = writer.broadcast(lambda: _chosen(source, request.best))
            if request.pooled:
                alone = Topology(local_rank=topology.local_rank)
                mine = [folders[index] for index in topology.share(len(folders))]  # neighbours, which share a model
                parts = world.all_gather_object(_score_checkpoints(mine, request, alone, Writer(alone.world, 0)))
                outcomes = [outcome for part in parts for outcome in part]
            else:
                outcomes = _score_checkpoints(folders, request, topology, writer)
        if world.size > 1 and (hint := advice(torch.get_num_threads(), topology.local_size)):
            log.info("%s.", hint)
        result = _summary(outcomes)
        if file:
            writer.broadcast(lambda: durable.write_text(file, strict_json(result, indent=2)))
    return result


def check_layout(request: Request, alone: Topology) -> None:
    """Refuse a layout that cannot work, before its processes start. The first whole checkpoint stands for all."""
    source = request.source

    def check(config: Config, checkpoint: Checkpoint | None, objects: Objects) -> None:
        require_gpus(config)
        with computing(config, alone) as placed:
            task = deferred_task_of(config, checkpoint, objects)
            _build(config, task, checkpoint.sparse if checkpoint else None, placed, dry=True)

    with speaking(request.given.log, aloud=False):
        if isinstance(source, Recipe):
            return check(with_fixed_seed(source.config), None, source.objects)
        if is_shipped(source):
            raise InputError(f"{source} is a shipped folder, which one process scores; leave out --pool and the layout")
        folders = find_checkpoints(source)
        for folder in () if request.pooled else folders:  # a pool gives each checkpoint a process, so any model fits
            with suppress(Damaged):
                checkpoint = read_trained(folder).without_tensors()
                return check(_config_of(checkpoint, request), checkpoint, {})
    return None


def _config_of(checkpoint: Checkpoint, request: Request) -> Config:
    return stored_config(for_another_job(checkpoint.config), request.overrides, trust_code=request.trust_code)


def _chosen(source: Path, best: bool) -> list[Path]:
    if not best:
        return find_checkpoints(source)
    runs = find_folders(source, is_run) or [source]
    return [path for run in runs if (path := read_trained(run, best=True).path)]


def _score_checkpoints(folders: Sequence[Path], request: Request, topology: Topology, writer: Writer) -> list[Outcome]:
    """The model and the data are made anew only where the config changes."""
    outcomes: list[Outcome] = []
    built_for = None
    with ExitStack() as built:
        for folder in folders:
            try:
                checkpoint = writer.broadcast(partial(read_trained, folder), Checkpoint.without_tensors)
            except Damaged as damage:
                outcomes.append(({"checkpoint": str(folder), "error": str(damage)}, None))
                continue
            config = _config_of(checkpoint, request)
            if built_for != (config, checkpoint.files, checkpoint.sparse):
                built.close()
                built_for = config, checkpoint.files, checkpoint.sparse
                placed = built.enter_context(computing(config, topology))
                with deferring():
                    task = task_of_checkpoint(checkpoint, config)
                pipeline, batches = _build(config, task, checkpoint.sparse, placed)
            writer.broadcast(partial(require_fit, checkpoint, pipeline.network))
            load_weights(pipeline, writer, checkpoint)
            where = {"checkpoint": str(folder), "step": checkpoint.step, "epoch": checkpoint.state["epoch"]}
            outcomes.append(_score(where, pipeline, batches, config, checkpoint.state.get("last_cut", 0)))
    return outcomes


def _score_shipped(folder: Path, request: Request) -> Outcome:
    shipped, names_task = read_model(folder, best=request.best), "task" in request.overrides
    if "task" not in shipped.config and not names_task:
        raise InputError(f"{folder} holds no code; give your task as --task my_file.py:function, with its data")
    plain = {"task": request.overrides["task"], **shipped.config} if names_task else shipped.config
    config = with_fixed_seed(stored_config(plain, request.overrides, trust_code=request.trust_code or names_task))
    task = trained_task(shipped, config)
    val = score(task, config, micro_batches(task, config))
    where = {"checkpoint": str(folder), "step": shipped.step, "epoch": shipped.state["epoch"]}
    return where | {"val": val}, Goal.of(config.eval, task.score, val)


def _score_pretrained(recipe: Recipe, topology: Topology, *, holding: bool) -> Outcome:
    config = with_fixed_seed(recipe.config)
    pretrained = config.train.start_from or getattr(config.model, "pretrained", None)
    if not pretrained and spec_of(config.task).serving:
        raise InputError(f"the recipe {recipe.name} has no trained weights; give its run, or model.pretrained")
    where = {"checkpoint": str(pretrained or config.task), "step": 0, "epoch": 0.0}
    with computing(config, topology) as placed:
        task = deferred_task_of(config, None, recipe.objects)
        if untrained := task.untrained:
            raise InputError(
                f"{pretrained} has no weights for {listed(untrained)} that fit this task and data, so the scores would "
                "be those of random ones; train the recipe and score its run, or give data that it was trained for"
            )
        pipeline, batches = _build(config, task, None, placed, holding=holding)
        with nullcontext() if holding else pipeline.block_by_block():
            return _score(where, pipeline, batches, config)


def _build(
    config: Config,
    task: Task,
    stored: Descriptions | None,
    topology: Topology,
    *,
    holding: bool = True,
    dry: bool = False,
) -> tuple[Pipeline, Batches]:
    require_validation(task, config)
    if topology.world.size > 1:
        data = {"val": fingerprint(task.val, "Task.val").digest}
        require_agreement(topology.world, "data", data, "give every host the same files")
    trial = Batches(task.val, task.collate, size=2, micro=2, purpose="val")
    with returning_freed_memory():
        network = prepare(task, config, trial, None, topology.device, stored, holding=holding, dry=dry)
    ownership = assign_ownership(network, config, replicas=1, micro_count=1)  # replicas that only score share no state
    return Pipeline(network, ownership, topology), validation_batches(task, config)


def _score(where: dict[str, Any], pipeline: Pipeline, batches: Batches, config: Config, last_cut: int = 0) -> Outcome:
    val = evaluate(pipeline, batches, config)
    return where | {"val": val}, Goal.of(config.eval, pipeline.network.task.score, val, last_cut)


def _summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    results, damaged = [each for each, goal in outcomes if goal], [each for each, goal in outcomes if not goal]
    if not results:
        raise InputError("\n".join(each["error"] for each in damaged))
    for each in damaged:
        log.warning("%s", each["error"])
    first_goal = next(goal for _, goal in outcomes if goal)
    return {"results": results, "damaged": damaged, **first_goal.summary(results)}
