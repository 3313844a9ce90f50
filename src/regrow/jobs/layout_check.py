"""Refusing a layout that cannot work before its processes start. One process builds the model as they all would."""

from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.wording import counted
from regrow.config.schema import Config
from regrow.data.batches import training_batches
from regrow.distributed.topology import Topology
from regrow.jobs.evaluate import Request
from regrow.jobs.evaluate.scoring import build_for_scoring
from regrow.jobs.train.start import default_out, find_start
from regrow.model.network import prepare
from regrow.runs.checkpoint import Checkpoint, find_checkpoints, read_checkpoint
from regrow.runs.folder import RunFolder
from regrow.runs.state_file import Damaged
from regrow.tasks.building import computing, task_of, with_fixed_seed
from regrow.tasks.recipes import NO_OBJECTS, Objects, Recipe, for_another_job, stored_config
from regrow.training.console import speaking
from regrow.training.device import uses_gpu
from regrow.training.ownership import assign_ownership
from regrow.training.state import without_tensors


def check_training(recipe: Recipe, source: Path | None, alone: Topology, *, writes_run: bool) -> None:
    """The run's folder is neither made nor changed. Warnings are left to the run, which would repeat them."""
    given, replicas = recipe.config, recipe.config.layout.replicas or 1
    config, checkpoint, stored, finished = with_fixed_seed(given), None, None, False
    with speaking(given.log, aloud=False), ExitStack() as stack:
        if writes_run:
            folder = RunFolder(given.out or default_out(recipe, source))
            folder.refuse_if_foreign()
            start = find_start(given, folder, source).without_tensors()
            config = start.settle(given, Topology(replicas=Group(0, replicas)))
            checkpoint, stored, finished = start.checkpoint, start.sparse_layers(config), bool(start.result)
        if not finished:  # a finished run only gives its result, on any machine
            _require_gpus(config)
            alone = stack.enter_context(computing(config, alone))
        task = task_of(config, checkpoint, recipe.objects)
        batches, timeline = training_batches(task, config)
        network = prepare(task, config, batches, timeline, alone.device, stored)
        network.norms.refuse_synchronised()
        assign_ownership(network, config, replicas, len(batches.micro_rows(0)))


def check_scoring(request: Request, alone: Topology) -> None:
    """Of several checkpoints, the first whole one stands for all. A pool gives each a process, so any model fits."""
    source = request.source
    with speaking(request.given.log, aloud=False):
        if isinstance(source, Recipe):
            _check_model(with_fixed_seed(source.config), None, source.objects, alone)
            return
        folders = find_checkpoints(source)
        for folder in () if request.pooled else folders:
            with suppress(Damaged):
                checkpoint = without_tensors(read_checkpoint(folder, optimizer=False))
                plain = for_another_job(checkpoint.config)
                config = stored_config(plain, request.overrides, trust_code=request.trust_code)
                _check_model(config, checkpoint, NO_OBJECTS, alone)
                return


def _check_model(config: Config, checkpoint: Checkpoint | None, objects: Objects, alone: Topology) -> None:
    _require_gpus(config)
    with computing(config, alone) as placed:
        task = task_of(config, checkpoint, objects)
        build_for_scoring(config, task, checkpoint.sparse if checkpoint else None, placed)


def _require_gpus(config: Config) -> None:
    processes = config.layout.process_count
    if uses_gpu(config.compute) and (gpus := torch.cuda.device_count()) < processes:
        raise InputError(
            f"each process needs a GPU of its own, but the layout has {processes} processes and this machine has "
            f"{counted(gpus, 'GPU')}; give fewer layout.replicas or layout.stages, or --compute.device cpu"
        )
