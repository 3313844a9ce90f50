"""What a run says before its first step: the model's layers, the plan, and anything that looks unwise."""

import logging
import math

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from regrow.base.numbers import CPU
from regrow.base.wording import as_table, counted
from regrow.distributed.launch.cores import advice
from regrow.distributed.topology import Topology
from regrow.model.network import Network
from regrow.optim.schedules import floor_step
from regrow.sparse.kernels import backend_name
from regrow.sparse.layer import SparseLayer
from regrow.sparse.sparsify import sparse_layers
from regrow.training.device import device_name
from regrow.training.plan import Plan

_MOST_LAYERS = 40

log = logging.getLogger("regrow")


def announce(plan: Plan, topology: Topology) -> None:
    """To be called before the other processes' weights are released, since it needs their shapes."""
    config, network, batches, timeline = plan.config, plan.network, plan.batches, plan.timeline
    log.info("%s", _layer_table(network.task.model, None if config.log.level == "debug" else _MOST_LAYERS))
    micro_count, threads = len(batches.micro_rows(0)), config.compute.threads or 1
    log.info(
        f"Training on {batches.samples:,} samples for {timeline.total_steps:,} steps of {config.batch.size:,} "
        f"({timeline.steps_per_epoch:,} an epoch, {counted(micro_count, 'micro-batch', 'es')} each), "
        f"in {config.precision.mode}."
    )
    if pruning := plan.pruning:
        log.info(f"Pruning every {counted(pruning.every, 'step')}, to the final density at step {pruning.end:,}.")
    gpu = "" if topology.device == CPU else f" and one {device_name(config.compute)}"
    log.info(f"Layout: {topology.describe()}, with {counted(threads, 'thread')}{gpu} a process.")
    for stage, blocks in enumerate(plan.ownership.split if config.layout.stage_count > 1 else ()):
        log.info("  stage %d: %s", stage, ", ".join(network.blocks[index].name for index in blocks))
    _name_kernels(network)
    if not gpu and (hint := advice(threads, topology.local_size)):
        log.info("%s.", hint)
    for warning in cautions(plan, topology.replicas.size):
        log.warning("%s", warning)


def cautions(plan: Plan, replicas: int) -> list[str]:
    """Settings that work, but are unlikely to be what was wanted."""
    config, network, micro_count = plan.config, plan.network, len(plan.batches.micro_rows(0))
    found = [network.precision.notice()]
    stages = config.layout.stage_count
    if micro_count < replicas * stages:
        found.append(
            f"a step has {counted(micro_count, 'micro-batch', 'es')}, too few to keep {replicas} x {stages} "
            f"(replicas x stages) busy; lower batch.micro to {max(config.batch.size // (replicas * stages), 1)} or less"
        )
    if config.batch.micro_size == 1 and any(isinstance(norm, _BatchNorm) for norm in network.norms.modules.values()):
        found.append(
            "batch norm sees one sample at a time, and evaluation will not; raise batch.micro, or use group norm"
        )
    if config.sparsity and not network.sparse:
        found.append("sparsity is set, but no layer of the model is sparse")
    elif config.sparsity and config.sparsity.method != "static":
        floor, last = floor_step(config.schedule, plan.timeline), plan.regrowth.last_step
        if floor is not None and 0 < floor <= last:
            found.append(
                f"the learning rate reaches its floor at step {floor:,}, but regrowth moves weights until step "
                f"{last:,}, and those will hardly be trained; lower sparsity.until, or lengthen the schedule"
            )
    return [text for text in found if text]


def _name_kernels(network: Network) -> None:
    dtypes = {layer.values.dtype for layer in sparse_layers(network.task.model).values()}
    device = network.precision.device
    for backend, dtype in {backend_name(dtype, device): dtype for dtype in dtypes}.items():
        log.info("Sparse kernels: %s.", backend)
        if backend == "reference" and device == CPU:  # the GPU's back end says itself what it lacks
            missing = "they are not built or are switched off; install regrow with a C++ compiler at hand"
            why = missing if backend_name() == "reference" else f"they do not take {dtype}"
            log.warning("sparse layers run on the slow reference back end, and not the vector kernels: %s", why)


def _layer_table(model: nn.Module, most: int | None) -> str:
    rows, seen, stored, full = [], set[nn.Parameter](), 0, 0
    for name, module in model.named_modules():
        if not (own := list(module.parameters(recurse=False))):
            continue
        new = [parameter for parameter in own if parameter not in seen]
        seen.update(own)
        weights = dense = sum(parameter.numel() for parameter in new)
        shape, density = tuple(own[0].shape), "" if new else "tied"
        if isinstance(module, SparseLayer):
            shape, others = tuple(module.weight.shape), weights - module.values.numel()
            weights, dense = others + module.nonzeros, others + math.prod(shape)
            density = f"{module.nonzeros / math.prod(shape):.3g}"
        stored, full = stored + weights, full + dense
        rows.append((name or "model", type(module).__name__, " x ".join(map(str, shape)), density, f"{weights:,}"))
    if most is not None and len(rows) > most:
        rows[most // 2 : -most // 2] = [(f"({len(rows) - most} more)", "", "", "", "")]
    total = ("total", "", f"{full:,} if dense" if stored < full else "", "", f"{stored:,}")
    return as_table([("layer", "type", "shape", "density", "weights"), *rows, total], right=(3, 4))
