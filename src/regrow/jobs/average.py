"""Averaging a run's checkpoints into a new one: `regrow average` and `regrow.average`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensors, lazy, pieces
from regrow.base.seeding import keeping_generators
from regrow.config.layout import LayoutSection
from regrow.config.schema import Config
from regrow.data.batches import Batches
from regrow.distributed.launch.world import run_alone
from regrow.distributed.topology import Topology
from regrow.distributed.writer import Writer
from regrow.model.metric_sums import MetricSums, add
from regrow.runs import durable
from regrow.runs.checkpoint import AVERAGES, Checkpoint, checkpoints_of, read_checkpoint, read_trained, write_checkpoint
from regrow.runs.folder import regular_steps
from regrow.runs.outputs import folder_destination, require_writable
from regrow.sparse.regrowth.averages import realigned
from regrow.tasks.building import task_of_checkpoint
from regrow.tasks.recipes import for_another_job, stored_config
from regrow.training.device import computing
from regrow.training.pipeline import Pass, Pipeline
from regrow.training.plan import make_plan
from regrow.training.state import load_weights, require_fit

_STATISTICS = ("running_mean", "running_var")
_ENOUGH_SAMPLES = 50_000


def average(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    last: int | None = None,
    decay: float | None = None,
    to: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> Path:
    """Write the average of a run's checkpoints as an ordinary checkpoint, and return its folder.

    Batch norms' statistics are measured anew on the training data, since those of other weights do not fit the average.

    Args:
        run: The run's folder.
        overrides: Settings to lay over the run's own for that, such as where its data lies now.
        last: Average only so many of the newest checkpoints.
        decay: Make it an exponential average, which keeps this share of what it has at each newer checkpoint.
        to: A folder that does not exist yet. By default one under `averages` in the run's.
        trust_code: Allow the run to name Python code, which is run if there are statistics to measure.
    """
    if last is not None and last < 1:
        raise InputError(f"--last is {last}; give 1 or more")
    if decay is not None and not 0 <= decay < 1:
        raise InputError(f"--decay is {decay}; give a fraction below 1, such as 0.9")
    run = Path(run).expanduser()
    if not (found := checkpoints_of(run)):
        raise InputError(f"{run} is not a run with checkpoints; give a run's own folder")
    newest = read_checkpoint(found[max(found)])
    keep = newest.config.get("checkpoint", {}).get("keep")
    steps = regular_steps(
        found, newest.state.get("saved_as_best", ()), keep if isinstance(keep, int) and not last else None
    ) or list(found)
    if last is not None and last > len(steps):
        raise InputError(f"--last is {last}, but {run} has {len(steps)}; a run keeps more with checkpoint.keep")
    steps = steps[-(last or 0) :]
    name = f"{'mean' if decay is None else f'decay-{decay:g}'}-{steps[0]}-to-{steps[-1]}"
    folder = folder_destination(to) if to else run / AVERAGES / name
    if to and os.path.lexists(folder):
        raise InputError(f"{folder} exists already; give a new folder as --to")
    require_writable(folder)

    newest = newest if newest.step == steps[-1] else read_checkpoint(found[steps[-1]])
    model = _average_weights((read_trained(found[step]) for step in steps), _shares(len(steps), decay), newest)
    if any(key.endswith(_STATISTICS) for key in model):
        config = stored_config(for_another_job(newest.config), overrides, trust_code=trust_code)
        weights = replace(newest, model=model)
        model |= run_alone(lambda alone: _new_statistics(config, weights, alone), LayoutSection(), 1)
    if folder.exists():
        durable.remove(folder)
    write_checkpoint(folder, replace(newest, model=model, ema={}, state=newest.state | {"average_of": steps}))
    return folder


def _new_statistics(config: Config, checkpoint: Checkpoint, alone: Topology) -> dict[str, Tensor]:
    with keeping_generators(), computing(config, alone) as alone:
        task = task_of_checkpoint(checkpoint, config)
        plan = make_plan(task, config, alone, checkpoint.sparse, resumed=True)
        require_fit(checkpoint, plan.network)
        pipeline = Pipeline(plan.network, plan.ownership, alone)
        load_weights(pipeline, Writer(alone.world, 0), checkpoint)
        _recompute_statistics(pipeline, plan.batches)
    measured = pipeline.state()
    return {key: measured[key].cpu() for key in measured if key.endswith(_STATISTICS)}


@torch.no_grad()
def _recompute_statistics(pipeline: Pipeline, batches: Batches) -> None:
    """From the micro-batches of the first epoch, or its first 50,000 samples. `pipeline` holds the whole model."""
    network, samples = pipeline.network, 0
    total: MetricSums = {}
    with network.norms.intercepted():
        for step in range(batches.steps_per_epoch):
            micros = range(len(batches.micro_rows(step)))
            data = dict(zip(micros, batches.fetch_many(step, micros), strict=True))
            counts = {micro: network.objective.counts(batch) for micro, batch in data.items()}
            forward = Pass(
                pipeline, ("statistics", step), micros, batches.micro_rows(step), data, counts, wants_metrics=False
            )
            forward.run()
            total = reduce(add, forward.sums.values(), total)
            samples += sum(batch.rows for batch in data.values())
            if samples >= _ENOUGH_SAMPLES:
                break
    network.norms.apply(total, momentum=1.0)


def _shares(count: int, decay: float | None) -> list[float]:
    """Each checkpoint's weight in the average, oldest first. An exponential average starts from the oldest."""
    if decay is None:
        return [1 / count] * count
    return [decay ** (count - 1 - index) * (1 - decay if index else 1) for index in range(count)]


def _average_weights(checkpoints: Iterable[Checkpoint], parts: Sequence[float], last: Checkpoint) -> LazyTensors:
    """Each is summed when it is looked up. Integer tensors, such as positions, are taken from `last`."""
    models, outline = [], _outline(last)
    for checkpoint in checkpoints:
        if _outline(checkpoint) != outline:
            raise InputError(f"{checkpoint.path} and {last.path} hold different models; average one run's checkpoints")
        models.append(checkpoint.model)
    layers = [alias for name, layer in last.sparse.items() for alias in (name, *layer["aliases"])]
    positions_of = {f"{layer}.values".lstrip("."): f"{layer}.positions".lstrip(".") for layer in layers}
    entries = lazy(last.model).entries

    def term(model: Mapping[str, Tensor], name: str) -> Tensor:
        key = positions_of.get(name)
        return realigned(model[name], model[key], last.model[key]) if key else model[name]

    def mean(name: str) -> Tensor:
        total = torch.zeros(entries[name].shape, dtype=torch.float64)
        for model, part in zip(models, parts, strict=True):
            _add(total, term(model, name), part)
        return total.to(entries[name].dtype)

    floats = [name for name, entry in entries.items() if entry.dtype.is_floating_point]
    return LazyTensors({**entries, **{name: replace(entries[name], load=partial(mean, name)) for name in floats}})


def _add(total: Tensor, term: Tensor, share: float) -> None:
    for sums, piece in zip(pieces(total), pieces(term), strict=True):
        sums.add_(piece, alpha=share)


def _outline(checkpoint: Checkpoint) -> tuple[object, object]:
    """The model, but for its sparse layers' numbers of blocks, which gradual pruning changes."""
    layers = [alias for name, layer in checkpoint.sparse.items() for alias in (name, *layer["aliases"])]
    sized = {f"{layer}.{key}".lstrip(".") for layer in layers for key in ("values", "positions")}
    shapes = {name: entry.shape[name in sized :] for name, entry in lazy(checkpoint.model).entries.items()}
    return shapes, {name: {**layer, "blocks": None} for name, layer in checkpoint.sparse.items()}
