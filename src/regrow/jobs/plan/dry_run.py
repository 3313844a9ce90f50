"""Setting a run up as far as its first step, and describing its batches, blocks and stages."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.seeding import keeping_generators
from regrow.config.layout import readable_size
from regrow.config.lengths import Timeline
from regrow.config.schema import Config
from regrow.data.batches import Batches
from regrow.distributed.launch.world import run_alone
from regrow.distributed.schedule import idle_share
from regrow.distributed.topology import Topology
from regrow.jobs.plan.footprint import footprints
from regrow.jobs.plan.traffic import traffic
from regrow.jobs.train.run import make_trainer
from regrow.jobs.train.start import Start, preview_start
from regrow.model.network import Network
from regrow.sparse.sparsify import sparse_layers
from regrow.tasks.building import callbacks_of, deferred_task_of, teacher_of
from regrow.tasks.recipes import Recipe
from regrow.training.console import speaking
from regrow.training.ownership import Ownership, assign_ownership, block_costs
from regrow.training.plan import make_plan
from regrow.training.summary import cautions


def plan_here(recipe: Recipe) -> dict[str, Any]:
    given = recipe.config
    with speaking(given.log, aloud=True), keeping_generators(), torch.enable_grad():
        start = preview_start(recipe, None)
        return run_alone(partial(_plan, recipe, start), given.layout, start.compute.threads or 1)


def _plan(recipe: Recipe, start: Start, alone: Topology) -> dict[str, Any]:
    count = recipe.config.layout.replicas or 1
    replicas = [Topology(replicas=Group(rank, count)) for rank in range(count)]
    config = start.settle(recipe.config, replicas[0])
    task = deferred_task_of(config, start.checkpoint, recipe.objects)
    stored, teacher = start.sparse_layers(config), teacher_of(config, task, recipe.objects)
    plan = make_plan(
        task, config, replicas[0], stored, resumed=start.resumed, calibrate=False, teacher=teacher, dry=True
    )
    network, ownership, micro_count = plan.network, plan.ownership, len(plan.batches.micro_rows(0))
    shares = [replica.share(micro_count) for replica in replicas]

    found = cautions(plan, count)
    split = recommended = _split(network, config, ownership, shares)
    if config.layout.split:
        free = config.model_copy(update={"layout": config.layout.model_copy(update={"split": ()})})
        try:
            recommended = _split(network, config, assign_ownership(network, free, count, micro_count), shares)
        except InputError as error:  # no split fits layout.memory; a run with a given split does not check
            found.append(str(error))
    budget, needed = config.layout.memory, max(process["total"] for process in split["memory"])
    if budget and needed > budget:
        found.append(
            f"a process will hold {readable_size(needed)}, which is more than layout.memory; "
            "try more stages, layout.recompute, layout.shard_optimizer or a smaller batch.micro"
        )
    result = {
        "out": str(start.folder),
        "start_step": start.step,
        "finished": bool(start.result),
        "batch": _batch(plan.batches, plan.timeline, replicas),
        "blocks": _blocks(network, config),
        "split": split,
        "recommended": None if recommended == split else recommended,
        "shapes_only": network.shapes_only,
        "cautions": found,
        # `seed: random` stays as it is until the run has begun and drawn one.
        "config": config.plain() | ({} if start.checkpoint or start.result else {"seed": recipe.config.seed}),
    }
    # These are built only for their checks. They come last, since a trainer frees the weights of other stages.
    callbacks_of(config, recipe.objects, ())
    make_trainer(recipe, plan, alone)
    return result


def _batch(batches: Batches, timeline: Timeline, replicas: Sequence[Topology]) -> dict[str, Any]:
    def step(rows: list[int]) -> dict[str, Any]:
        shares = (replica.share(len(rows)) for replica in replicas)
        return {"micro_batches": rows, "replicas": [rows[share.start : share.stop] for share in shares]}

    per_epoch = timeline.steps_per_epoch
    first, last = batches.micro_rows(0), batches.micro_rows(per_epoch - 1)
    return {
        "samples": batches.samples,
        "dropped": batches.samples - (per_epoch - 1) * sum(first) - sum(last),
        "steps": timeline.total_steps,
        "steps_per_epoch": per_epoch,
        "step": step(first),
        "short_step": step(last) if last != first and timeline.total_steps >= per_epoch else None,
    }


def _blocks(network: Network, config: Config) -> list[dict[str, Any]]:
    return [
        {
            "name": cost.name,
            "parameters": _count_parameters(network, range(index, index + 1)),
            "flops": round(cost.total_work),
            "activation_bytes": cost.activation_bytes,
            "recomputed": cost.recomputed,
        }
        for index, cost in enumerate(block_costs(network, config))
    ]


def _split(network: Network, config: Config, ownership: Ownership, shares: Sequence[range]) -> dict[str, Any]:
    layout, costs = config.layout, block_costs(network, config)
    work = [sum(costs[index].total_work for index in blocks) for blocks in ownership.split]
    stages = [
        {
            "blocks": [costs[index].name for index in blocks],
            "process": process,
            "parameters": _count_parameters(network, blocks),
            "flops": round(flops),
        }
        for blocks, process, flops in zip(ownership.split, layout.stage_processes, work, strict=True)
    ]
    return {
        "stages": stages,
        "memory": [asdict(held) | {"total": held.total} for held in footprints(network, config, ownership, shares)],
        "traffic": [*map(asdict, traffic(network, config, ownership, shares))],
        "idle_share": idle_share(layout.schedule, layout.stage_processes, len(shares[0]), work),
    }


def _count_parameters(network: Network, blocks: range) -> int:
    """A sparse layer counts its non-zeros, and a tied weight counts once."""
    sparse = {layer.values: layer.nonzeros for layer in sparse_layers(network.task.model).values()}
    parameters = {parameter for index in blocks for parameter in network.blocks[index].parameters.values()}
    return sum(sparse.get(parameter, parameter.numel()) for parameter in parameters)
