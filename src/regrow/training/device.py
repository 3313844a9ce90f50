"""Choosing a process's device, and setting PyTorch up for it while a job runs."""

import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from regrow.base.deferred import tensors_of
from regrow.base.errors import InputError, RunError
from regrow.base.numbers import CPU
from regrow.base.wording import counted
from regrow.config.layout import ComputeSection
from regrow.config.schema import Config
from regrow.distributed.topology import Topology
from regrow.model.compiling import compiler_set_up
from regrow.model.placement import host_embeddings, move
from regrow.optim.precision import Precision
from regrow.sparse.current_plan import trusting_versions

GPU = "cuda"

_NOT_DETERMINISTIC = re.compile(r"(.+?) does not have a deterministic implementation")
# PyTorch has a class only for its own allocator's failure. The driver, Triton, NCCL, cuBLAS and cuDNN use these words.
_GPU_IS_FULL = re.compile(r"(?i:cuda).*out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC")
_ON_THE_CPU = "give --compute.device cpu"


def uses_gpu(compute: ComputeSection) -> bool:
    if compute.device == "cpu":
        return False
    available = _gpus().is_available()
    if compute.device == "cuda" and not available:
        cause = "PyTorch sees no GPU" if torch.version.cuda else "this build of PyTorch has no CUDA"
        raise InputError(f"compute.device is cuda, but {cause}; {_ON_THE_CPU}")
    return available


def first_device(compute: ComputeSection) -> torch.device:
    """The device of a job that has only one process."""
    return torch.device(GPU, 0) if uses_gpu(compute) else CPU


def require_gpus(config: Config) -> None:
    """Refuse a layout with more processes than this machine has GPUs, before they are started."""
    processes = config.layout.process_count
    if uses_gpu(config.compute) and (gpus := torch.cuda.device_count()) < processes:
        raise InputError(
            f"each process needs a GPU of its own, but the layout has {processes} processes and this machine has "
            f"{counted(gpus, 'GPU')}; give fewer layout.replicas or layout.stages, or {_ON_THE_CPU}"
        )


def device_name(compute: ComputeSection) -> str:
    return _gpus().get_device_name() if uses_gpu(compute) else "cpu"


@contextmanager
def computing(config: Config, topology: Topology) -> Iterator[Topology]:
    """Set the device and the compiler up, and give the topology with the device in it. Every process enters."""
    device = _choose(config.compute, topology)
    with ExitStack() as stack, _explaining_failures():
        if device != CPU:
            stack.enter_context(_gpus().device(device))
            stack.enter_context(trusting_versions())
            _set_arithmetic(config, stack)
            for group in (topology.world, topology.replicas):
                if group.size > 1:  # NCCL connects at a group's first operation, which all its members must join
                    dist.all_reduce(torch.zeros(1, device=device), group=group.handle)
        stack.enter_context(compiler_set_up(config))
        yield replace(topology, device=device)


@contextmanager
def gpu_arithmetic(config: Config) -> Iterator[None]:
    """For a job without a layout: a GPU rounds as it does under `computing`. PyTorch's default has TF32 in cuDNN."""
    with ExitStack() as stack:
        if uses_gpu(config.compute):
            _set_arithmetic(config, stack)
        yield


def place_to_serve(model: nn.Module, config: Config) -> torch.device:
    """Give a whole trained model the config's precision and device, and return the device for its inputs."""
    Precision.of(config.precision).cast_model(model)
    device = first_device(config.compute)
    on_host = host_embeddings(model, device) if config.layout.host_embedding else {}
    move((tensor for tensor in tensors_of(model) if tensor not in on_host), device)
    return device


def peak_device_memory(device: torch.device) -> int:
    return _gpus().max_memory_allocated(device)


def _gpus() -> Any:
    return torch.get_device_module(GPU)


def _choose(compute: ComputeSection, topology: Topology) -> torch.device:
    """A host's processes take its GPUs in turn. A launcher may also show each process only its own."""
    device, identity = CPU, None
    if uses_gpu(compute):
        device = torch.device(GPU, topology.local_rank % _gpus().device_count())
        identity = str(_gpus().get_device_properties(device).uuid)
    everyone = topology.world.all_gather_object((socket.gethostname(), identity))
    if len({identity is None for _, identity in everyone}) > 1:
        raise InputError(f"only some of the run's processes have a GPU; give each one, or {_ON_THE_CPU}")
    for host in dict(everyone) if identity else ():
        taken = [gpu for where, gpu in everyone if where == host]
        if (count := len(set(taken))) < len(taken):
            raise InputError(
                f"each process needs a GPU of its own, but {host} has {len(taken)} processes and "
                f"{counted(count, 'GPU')}; give fewer layout.replicas or layout.stages, or {_ON_THE_CPU}"
            )
    return device


def _set_arithmetic(config: Config, stack: ExitStack) -> None:
    """`stack` puts each setting back."""
    matmul, cudnn, precision = torch.backends.cuda.matmul, torch.backends.cudnn, config.precision
    _set_tf32(precision.tf32, stack)
    for holder, name, value in (
        (matmul, "allow_fp16_reduced_precision_reduction", precision.reduced_accumulation),
        (matmul, "allow_bf16_reduced_precision_reduction", precision.reduced_accumulation),
        (cudnn, "benchmark", not config.compute.exact),  # it chooses kernels by timing them
        (torch.utils.deterministic, "fill_uninitialized_memory", False),
    ):
        stack.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)
    if config.compute.exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        enabled = torch.are_deterministic_algorithms_enabled()
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, enabled, warn_only=lenient)
        torch.use_deterministic_algorithms(True)


def _set_tf32(allowed: bool, stack: ExitStack) -> None:
    """Sets PyTorch's older and newer flags alike. It reads both, and the older ones raise if the two disagree."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    operations = matmul, cudnn.conv, cudnn.rnn
    for operation in (*operations, backends.mkldnn.matmul):  # last, since the older setters write to these too
        stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
    stack.callback(torch.set_float32_matmul_precision, _or_default(torch.get_float32_matmul_precision, "highest"))
    stack.callback(setattr, cudnn, "allow_tf32", _or_default(lambda: cudnn.allow_tf32, True))
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    for operation in operations:  # or cuDNN would go on following `torch.backends.fp32_precision`
        operation.fp32_precision = "tf32" if allowed else "ieee"


def _or_default(read: Callable[[], Any], default: Any) -> Any:
    """An older setting cannot be read in a program that uses only the newer ones, and so has left it alone."""
    try:
        return read()
    except RuntimeError:
        return default


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if found := _NOT_DETERMINISTIC.match(str(error)):
            raise InputError(
                f"the model uses {found[1]}, which gives other bits each time on a GPU; replace it, or give up the "
                "same bits with compute.exact: false"
            ) from error
        on_gpu = isinstance(error, torch.OutOfMemoryError) or bool(_GPU_IS_FULL.search(str(error)))
        if on_gpu or isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise RunError(
                f"out of memory{' on the GPU' * on_gpu}. These need less and give "
                "the same weights: layout.recompute, layout.stages, layout.shard_optimizer, layout.offload_optimizer "
                "(on a GPU) and a lower eval.micro. So do a lower batch.micro, a 16-bit precision.mode and "
                "compute.exact: false, but they change the weights. `regrow plan` shows what takes the memory."
            ) from error
        raise
