"""All that a checkpoint holds, spread over the processes of a run. A checkpoint bears no trace of how it was spread."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from fractions import Fraction
from typing import Any, TypeVar

import torch
from torch import Tensor

from regrow.base.errors import InputError, RunError
from regrow.base.lazy_tensors import in_batches, lazy
from regrow.distributed.topology import Topology
from regrow.distributed.writer import Writer
from regrow.model.network import Network
from regrow.optim.adapter import Maker
from regrow.optim.builtin import BuiltinOptimizer
from regrow.optim.custom import CustomOptimizer
from regrow.optim.ema import MovingAverage
from regrow.optim.loss_scale import LossScale
from regrow.optim.protocol import Optimizer
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.digests import tensor_digests, weights_sha256
from regrow.training.gradients import GradientAccumulator
from regrow.training.history import History
from regrow.training.machine import describe_machine
from regrow.training.pipeline import Pipeline
from regrow.training.plan import Plan
from regrow.training.provenance import Provenance

T = TypeVar("T")


class TrainState:
    """One process's part of it. Every process calls each public method, in the same order, but for `resize`.

    Attributes:
        step: The steps completed.
        pipeline: The stages of the model that this process holds.
        stopped_by: What ended the run before its last step.
        finished: The callbacks have been told of the last step, so the weights are final.
        saved_as_best: The steps that were saved for no other reason than their score.
        callbacks: The state of each of the user's callbacks, by name.
    """

    def __init__(self, plan: Plan, topology: Topology, provenance: Provenance, make_optimizer: Maker | None) -> None:
        config, network = plan.config, plan.network
        self.plan, self.topology, self.provenance = plan, topology, provenance
        # A user's function is shown the whole model, so it comes before the pipeline frees the other stages' weights.
        custom = _custom_optimizer(make_optimizer, plan, topology) if make_optimizer else None
        self.pipeline = Pipeline(network, plan.ownership, topology)
        self.gradients = GradientAccumulator(self.pipeline, exact=config.compute.exact)
        if custom:
            divided = plan.ownership.owners is not None or len(set(plan.ownership.block_processes)) > 1
            custom.keep_only(self.pipeline.updated, divided=divided)
        self.optimizer: Optimizer = custom or BuiltinOptimizer(
            self.pipeline.updated,
            network.trainable,
            config.optimizer,
            config.precision,
            int(config.seed),
            offload=config.layout.offload_optimizer,
        )
        self.ema = MovingAverage(self._trained_tensors(), config.train.ema) if config.train.ema else None
        self.loss_scale = LossScale(config.precision, plan.timeline)
        self.history = History()
        self.step = 0
        self.stopped_by: str | None = None
        self.finished = False
        self.saved_as_best: list[int] = []
        self.callbacks: dict[str, Any] = {}

    @property
    def is_complete(self) -> bool:
        return self.step == self.plan.timeline.total_steps or self.stopped_by is not None

    def best_step(self) -> int | None:
        evaluations = self.history.evaluations
        if not evaluations or evaluations[-1]["step"] < self.plan.last_cut:
            return None
        return int(self.plan.goal(evaluations[-1]["val"]).best_of(evaluations)["step"])

    def per_weight(self, layer: str) -> dict[str, Tensor]:
        """All that this process keeps for each weight of a sparse layer, which must move when its connections do."""
        average = self.ema.averages.get(self.pipeline.layers[layer].values) if self.ema else None
        return self.optimizer.per_weight(values_name(layer)) | ({} if average is None else {"ema": average})

    def resize(self, kept: Mapping[str, Tensor]) -> None:
        """Shrink sparse layers to the blocks at these rising indices into their `values`, with all that goes with them.

        Every replica that holds the layers calls it, after a step's gradients have been used.
        """
        for name, indices in kept.items():
            layer = self.pipeline.layers[name]
            layer._shrink(indices)
            self.optimizer.resize(values_name(name), indices)
            if self.ema and layer.values in self.ema.averages:
                self.ema.averages[layer.values] = self.ema.averages[layer.values][indices]
        self.gradients = GradientAccumulator(self.pipeline, exact=self.plan.config.compute.exact)

    def block_counts(self) -> dict[str, int]:
        """The active blocks of each sparse layer of the whole model."""
        return self._from_stages({name: len(layer.positions) for name, layer in self.pipeline.layers.items()})

    def sparse_layers(self) -> dict[str, Any]:
        """The description of each sparse layer of the whole model, as it is now."""
        counts = self.block_counts()
        return {name: {**described, "blocks": counts[name]} for name, described in self.plan.network.sparse.items()}

    def to_checkpoint(self) -> Checkpoint:
        """With only this process's share of the tensors, which are the live ones. `Writer.collect` joins the shares."""
        config, network = self.plan.config, self.plan.network
        self.history.catch_up()
        self._checksum(self.pipeline.state())
        first = self.topology.replicas.rank == 0
        model = self.pipeline.state() if first else {}
        optimizer = self.optimizer.state_dict() if first or self.plan.ownership.owners is not None else {}
        ema = self.ema.state_dict() if first and self.ema else {}
        state = {
            **self.provenance.record(),
            "epoch": self.step / self.plan.timeline.steps_per_epoch,
            "machine": describe_machine(config.compute),
            "loss_scale": self.loss_scale.state_dict(),
            "journal": asdict(self.history),
            "best": self.best_step(),
            "last_cut": self.plan.last_cut,
            "saved_as_best": self.saved_as_best,
            "stopped_by": self.stopped_by,
            "finished": self.finished,
            "callbacks": self.callbacks,
        }
        files = dict(network.task.files)
        return Checkpoint(self.step, config.plain(), model, optimizer, self.sparse_layers(), state, files, ema=ema)

    def restore(self, checkpoint: Checkpoint, writer: Writer, *, resumed: bool) -> None:
        """Go on from the writer's checkpoint. Unless `resumed`, it is another run's, whose history stays there."""
        total = self.plan.timeline.total_steps
        if checkpoint.step >= total and not resumed:
            raise InputError(
                f"{checkpoint.path} is at step {checkpoint.step}, and this recipe ends at step {total}; a run from it "
                "goes on from its step, so raise train.steps or train.epochs"
            )
        writer.broadcast(lambda: require_fit(checkpoint, self.plan.network))
        with writer.sharing(checkpoint.tensors()) as tensors:
            shared = checkpoint.with_tensors(tensors)
            _load_own_weights(self.pipeline, shared)
            self.optimizer.load_state_dict(shared.optimizer, resumed=resumed)
            if self.ema:
                self.ema.load_state_dict(shared.ema)
        self.step, saved = checkpoint.step, checkpoint.state
        if not resumed:
            self._require_final_sizes()
        self.loss_scale.load_state_dict(saved["loss_scale"])
        if resumed:
            self.history, self.saved_as_best = History(**saved["journal"]), saved.get("saved_as_best", [])
            self.stopped_by, self.callbacks = saved.get("stopped_by"), saved.get("callbacks", {})
            self.finished = saved.get("finished", False)

    def result(self) -> dict[str, Any]:
        """The run's result so far."""
        history, network, pipeline = self.history, self.plan.network, self.pipeline
        history.catch_up()
        sparse = {layer.values: layer.nonzeros for layer in pipeline.layers.values()}
        held = {name: p for name, p in network.task.model.named_parameters() if p not in pipeline.released}
        flops = network.flops(self.block_counts()) * history.samples + history.flops_before_cuts
        result = {
            "step": self.step,
            "weights_sha256": self._checksum(pipeline.state()),
            "ema_sha256": self.ema and self._checksum(pipeline.state() | self.ema.state_dict()),
            "train": history.train(network.task),
            "val": history.evaluations[-1]["val"] if history.evaluations else None,
            "seconds": history.seconds,
            "time_to_train": history.elapsed,
            "nonzeros": sum(self._from_stages({name: sparse.get(p, p.numel()) for name, p in held.items()}).values()),
            "flops": round(Fraction(flops, network.measured_rows)),
            "stopped_by": self.stopped_by,
            **self.provenance.record(),
        }
        return {key: value for key, value in result.items() if value is not None}

    def _require_final_sizes(self) -> None:
        """Another run's checkpoint may be denser than the schedule, at a step after which no cut is left."""
        if (pruning := self.plan.pruning) and self.step >= pruning.end:
            kept = pruning.kept(self.pipeline.layers, self.step, self.topology.pipeline)
            if self._from_stages(dict.fromkeys(kept)):
                raise InputError(
                    f"the checkpoint has not reached sparsity.density at step {self.step}, and this recipe's last cut "
                    f"is at step {pruning.end}; raise sparsity.prune_until or train.steps"
                )

    def _trained_tensors(self) -> dict[str, Tensor]:
        """This process's trainable parameters and batch norm statistics, under each of their names."""
        network = self.plan.network
        statistics = (buffer for norm in network.norms.modules.values() for buffer in norm.buffers())
        trained = {*self.pipeline.parameters.values(), *filter(Tensor.is_floating_point, statistics)}
        trained -= self.pipeline.released
        return {name: t for name, t in network.task.model.state_dict(keep_vars=True).items() if t in trained}

    def _from_stages(self, mine: Mapping[str, T]) -> dict[str, T]:
        return merged(self.topology.pipeline.all_gather_object(mine))

    def _checksum(self, held: Mapping[str, Tensor]) -> str:
        """The whole model's checksum. Raises if a weight is not finite, or if two processes disagree on one."""
        broken = [name for name, parameter in self.pipeline.parameters.items() if not parameter.isfinite().all()]
        found = self.topology.world.all_gather_object((tensor_digests(held), broken))
        if broken := [name for _, names in found for name in names]:
            raise RunError(
                f"step {self.step}: the update left {broken[0]} with values that are not finite; lower optimizer.lr, "
                "or set optimizer.clip_norm"
            )
        # Without `compute.exact`, each replica's copy of such a module goes its own way, and the first one's is saved.
        may_differ = () if self.plan.config.compute.exact else self.plan.network.stateful
        digests: dict[str, str] = {}
        for rank, (theirs, _) in enumerate(found):
            for name, digest in theirs.items():
                if digests.setdefault(name, digest) != digest and name.rpartition(".")[0] not in may_differ:
                    raise RunError(
                        f"step {self.step}: the processes no longer agree on {name} (rank {rank} differs), so nothing "
                        "is saved; look for a module or a callback that changes it in only some, or for unlike hosts"
                    )
        return weights_sha256(digests)


def _custom_optimizer(make: Maker, plan: Plan, topology: Topology) -> CustomOptimizer:
    config, network = plan.config, plan.network
    trainable = {name: p for name, p in network.task.model.named_parameters() if name in network.trainable}
    moves = config.sparsity is not None and config.sparsity.method != "static"
    changing = network.sparse if moves else network.targets
    regrown = [name for name in map(values_name, changing) if name in trainable]
    return CustomOptimizer(make, trainable, regrown, config, topology.device)


def values_name(layer: str) -> str:
    """The name of the parameter that holds a sparse layer's weights."""
    return f"{layer}.values" if layer else "values"


def load_weights(pipeline: Pipeline, writer: Writer, checkpoint: Checkpoint) -> None:
    """Load this process's part of the writer's model. Sparse layers take their sizes from the checkpoint."""
    with writer.sharing(checkpoint.model) as model:
        _load_own_weights(pipeline, replace(checkpoint, model=model))


def _load_own_weights(pipeline: Pipeline, checkpoint: Checkpoint) -> None:
    for name, layer in pipeline.layers.items():
        if (count := checkpoint.sparse[name]["blocks"]) != len(layer.positions):
            layer._shrink(torch.zeros(count, dtype=torch.int64))
    for batch in in_batches(lazy(checkpoint.model).only(pipeline.state())):
        pipeline.network.task.model.load_state_dict(batch, strict=False)


def require_fit(checkpoint: Checkpoint, network: Network) -> None:
    saved = {name: entry.shape for name, entry in lazy(checkpoint.model).entries.items()}
    for name in {**network.shapes, **saved}:
        layer = name.rpartition(".")[0]
        if name not in saved:
            fault = f"it has no {name}"
        elif name not in network.shapes:
            fault = f"the model has no {name}"
        elif saved[name] != network.shapes[name]:
            fault = f"its {name} has shape {list(saved[name])}, and the model's has {list(network.shapes[name])}"
        elif layer in network.sparse and checkpoint.sparse.get(layer) != network.sparse[layer]:
            fault = f"its sparse layer {layer} has another size or block"
        else:
            continue
        raise InputError(f"{checkpoint.path} does not fit: {fault}; give the model and sparsity that it was made with")


def merged(parts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    return {name: value for part in parts for name, value in part.items()}
