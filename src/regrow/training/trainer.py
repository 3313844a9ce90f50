"""All that one process holds while it trains, wired together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from regrow.base.errors import InputError
from regrow.config.lengths import Timeline
from regrow.config.schema import Config
from regrow.config.sparsity import SparsitySection
from regrow.data.batches import Batches
from regrow.distributed.gradient_sums import GradientSums
from regrow.distributed.topology import Topology
from regrow.model.network import Network
from regrow.optim.loss_scale import LossScale
from regrow.optim.schedules import rate_schedule
from regrow.optim.updater import Updater
from regrow.sparse.layer import SparseLayer
from regrow.sparse.regrowth import Regrowth
from regrow.sparse.rules import Rule
from regrow.sparse.schedule import RegrowthSchedule
from regrow.sparse.sparsify import sparse_layers
from regrow.training.histograms import Watcher
from regrow.training.ownership import Ownership
from regrow.training.pipeline import Pipeline


@dataclass(frozen=True)
class Trainer:
    config: Config
    network: Network
    topology: Topology
    ownership: Ownership
    batches: Batches
    timeline: Timeline
    pipeline: Pipeline
    parameters: Mapping[str, nn.Parameter]
    """The trainable parameters of this process's stages."""
    updated: Mapping[str, nn.Parameter]
    """Those of `parameters` whose optimiser state is here."""
    tied: Sequence[str]
    """Those of `updated` that several blocks use, in order of name."""
    layers: Mapping[str, SparseLayer]
    """The sparse layers of this process's stages."""
    sums: GradientSums[tuple[str, int]]
    updater: Updater
    rate: Callable[[int], float]
    loss_scale: LossScale
    regrowth: Regrowth
    watcher: Watcher


def assemble(
    config: Config,
    network: Network,
    topology: Topology,
    ownership: Ownership,
    batches: Batches,
    timeline: Timeline,
    rule: Rule | None,
) -> Trainer:
    """Keep this process's part of the network, and free the rest."""
    if not ownership.uses:
        raise InputError("the model has no parameter to train; check optimizer.freeze and `requires_grad`")
    model, seed, owners = network.task.model, int(config.seed), ownership.owners
    pipeline = Pipeline(network, ownership, topology)
    by_use = {
        (name, block.index): parameter
        for stage in pipeline.stages.values()
        for block in stage.blocks
        for name, parameter in block.parameters.items()
        if name in ownership.uses
    }
    parameters = {name: parameter for (name, _), parameter in by_use.items()}
    updated = {name: p for name, p in parameters.items() if owners is None or owners[name] == topology.replicas.rank}
    use_owners = None if owners is None else {use: owners[use[0]] for use in by_use}
    layers = {name: layer for name, layer in sparse_layers(model).items() if layer.values not in pipeline.released}
    sparsity = config.sparsity or SparsitySection()
    regrowth = Regrowth(
        {name: layer for name, layer in layers.items() if values_name(name) in parameters},
        rule,
        regrowth_schedule(sparsity, timeline),
        pooling=sparsity.pooling,
        seed=seed,
        group=topology.replicas,
    )
    leads = owners is not None or topology.replicas.rank == 0
    return Trainer(
        config=config,
        network=network,
        topology=topology,
        ownership=ownership,
        batches=batches,
        timeline=timeline,
        pipeline=pipeline,
        parameters=parameters,
        updated=updated,
        tied=sorted(name for name in updated if len(ownership.uses[name]) > 1),
        layers=layers,
        sums=GradientSums(by_use, topology.replicas, exact=config.compute.exact, owners=use_owners),
        updater=Updater(
            updated,
            network.trainable,
            config.optimizer,
            config.precision,
            seed,
            offload=config.layout.offload_optimizer,
        ),
        rate=rate_schedule(config.schedule, config.optimizer, timeline, config.batch.size),
        loss_scale=LossScale(config.precision, timeline),
        regrowth=regrowth,
        watcher=Watcher(config.log, timeline, network.blocks, regrowth, leads=leads),
    )


def regrowth_schedule(section: SparsitySection, timeline: Timeline) -> RegrowthSchedule:
    every, delay = timeline.steps(section.every), timeline.steps(section.delay)
    return RegrowthSchedule(
        timeline.total_steps, every, section.ratio, section.until, delay, section.phase, section.period
    )


def values_name(layer: str) -> str:
    """The name of the parameter that holds a sparse layer's weights."""
    return f"{layer}.values" if layer else "values"
