"""Between the tensors that are spread over a layout and a checkpoint, which bears no trace of one."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from regrow.base.errors import InputError, RunError
from regrow.base.pytree import map_tensors
from regrow.distributed.writer import Writer
from regrow.model.network import Network
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.digests import tensor_digests, weights_sha256
from regrow.training.pipeline import Pipeline
from regrow.training.trainer import Trainer

T = TypeVar("T")
Slots = dict[str, dict[str, Tensor]]


def check_weights(trainer: Trainer, step: int) -> str:
    """The checksum of the whole model, once its weights are found finite and the same wherever they are held."""
    network = trainer.network
    broken = [name for name, parameter in trainer.parameters.items() if not parameter.isfinite().all()]
    found = trainer.topology.world.all_gather_object((tensor_digests(trainer.pipeline.state()), broken))
    if broken := [name for _, names in found for name in names]:
        raise RunError(
            f"step {step}: the update left {broken[0]} with values that are not finite; lower optimizer.lr, or set "
            "optimizer.clip_norm"
        )
    # Without `compute.exact`, each replica's copy of such a module goes its own way, and the first one's is saved.
    may_differ = () if trainer.config.compute.exact else network.stateful
    digests: dict[str, str] = {}
    for rank, (held, _) in enumerate(found):
        for name, digest in held.items():
            if digests.setdefault(name, digest) != digest and name.rpartition(".")[0] not in may_differ:
                raise RunError(
                    f"step {step}: the processes no longer agree on {name} (rank {rank} differs), so nothing is saved; "
                    "look for a module that changes its state only now and then, or for hosts that are not alike"
                )
    return weights_sha256(digests)


def collect_tensors(trainer: Trainer, writer: Writer) -> tuple[dict[str, Tensor], Slots]:
    """The whole model and optimiser state, on the writer alone."""
    first_replica = trainer.topology.replicas.rank == 0
    model = trainer.pipeline.state() if first_replica else {}
    slots = trainer.updater.state_dict() if first_replica or trainer.ownership.owners is not None else {}
    parts = writer.collect(map_tensors(Tensor.cpu, (model, slots)))
    return _merged(model for model, _ in parts), _merged(slots for _, slots in parts)


def load_tensors(pipeline: Pipeline, writer: Writer, checkpoint: Checkpoint, updated: Collection[str] = ()) -> Slots:
    """Load this process's part of the writer's checkpoint, and return the optimiser state of the `updated` names."""
    writer.does(lambda: _check_fit(checkpoint, pipeline.network))
    wanted = writer.collect((list(pipeline.state()), list(updated)))
    parts = [(_only(checkpoint.model, a), _only(checkpoint.optimizer, b)) for a, b in wanted]
    model, slots = writer.hand_out(parts)
    pipeline.network.task.model.load_state_dict(model, strict=False)
    return slots


def without_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """What every process is told of the writer's checkpoint."""
    return replace(checkpoint, model={}, optimizer={})


def _check_fit(checkpoint: Checkpoint, network: Network) -> None:
    saved = {name: tensor.shape for name, tensor in checkpoint.model.items()}
    for name in {**network.shapes, **saved}:
        if name not in saved:
            fault = f"it has no {name}"
        elif name not in network.shapes:
            fault = f"the model has no {name}"
        elif saved[name] != network.shapes[name]:
            fault = f"its {name} has shape {list(saved[name])}, and the model's has {list(network.shapes[name])}"
        elif (layer := name.rpartition(".")[0]) in network.sparse and checkpoint.sparse.get(layer) != network.sparse[
            layer
        ]:
            fault = f"its sparse layer {layer} has another size or block"
        else:
            continue
        raise InputError(f"{checkpoint.path} does not fit: {fault}; give the model and sparsity that it was made with")


def _only(values: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: values[name] for name in names if name in values}


def _merged(parts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    return {name: value for part in parts for name, value in part.items()}
