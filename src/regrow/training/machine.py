"""The machine under a run: what of it decides the last bits, and how a run uses its memory."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from regrow.base.numbers import CPU
from regrow.config.layout import ComputeSection
from regrow.distributed.topology import Topology
from regrow.sparse.kernels import backend_name
from regrow.training.device import device_name, peak_device_memory

_CPU_INFO = Path("/proc/cpuinfo")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as in malloc.h
_NEVER = -1
_SMALL = 1 << 20
_LARGEST = 32 << 20  # that glibc takes from its heap. Left alone, it arrives there too, and trims at twice that.
_EMBEDDING = 128 << 20  # holds the gradient of BERT's vocabulary. Glibc before 2.35 refuses so high a threshold.
_VARIABLES = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}

_in_force: list[tuple[tuple[int, int], ...]] = []  # the settings of each `_tuned` that has not ended


def describe_machine(compute: ComputeSection) -> dict[str, str]:
    device = device_name(compute)
    kernels = backend_name(device="cpu" if device == "cpu" else "cuda")
    return {"torch": str(torch.__version__), "processor": _processor(), "device": device, "kernels": kernels}


def peak_resident() -> int:
    """The most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_memory(topology: Topology) -> dict[str, int]:
    """The most bytes that any process of the job has held so far. Every process takes part."""
    mine = {"memory": peak_resident()}
    if topology.device != CPU:
        mine["device_memory"] = peak_device_memory(topology.device)
    everyone = topology.world.all_gather_object(mine)
    return {key: max(peaks[key] for peaks in everyone) for key in mine}


def _processor() -> str:
    """The maker and the instructions that PyTorch uses, by which its libraries choose their kernels."""
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    makers = [line.partition(":")[2].strip() for line in lines if line.startswith(("vendor_id", "CPU implementer"))]
    return " ".join([platform.machine(), *makers[:1], torch.backends.cpu.get_cpu_capability()])


def keeping_freed_memory() -> AbstractContextManager[None]:
    """Glibc hands freed activations and gradients back to the system, and the next step faults them in. Not in here."""
    return _tuned((_MMAP_THRESHOLD, _LARGEST), (_MMAP_THRESHOLD, _EMBEDDING), (_TRIM_THRESHOLD, _NEVER))


def returning_freed_memory() -> AbstractContextManager[None]:
    """For going through a model part by part. Otherwise the heap grows by the holes that each part leaves."""
    return _tuned((_MMAP_THRESHOLD, _SMALL))


@contextmanager
def _tuned(*settings: tuple[int, int]) -> Iterator[None]:
    """Nothing is changed if the user has set glibc up through its variables."""
    if platform.libc_ver()[0] != "glibc" or _VARIABLES & os.environ.keys():
        yield
        return
    libc, outer = ctypes.CDLL(None), _in_force[-1] if _in_force else ()
    for setting in settings:
        libc.mallopt(*setting)
    _in_force.append(settings)
    try:
        yield
    finally:
        _in_force.pop()
        for setting in outer or ((_MMAP_THRESHOLD, _LARGEST), (_TRIM_THRESHOLD, 2 * _LARGEST)):
            libc.mallopt(*setting)
        if not outer:
            libc.malloc_trim(0)
