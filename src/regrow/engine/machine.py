"""The machine under a run: what of it decides the last bits, and how much of its memory has been used."""

import platform
import resource
import sys
from pathlib import Path

import torch

from regrow.base.numbers import CPU
from regrow.config.layout import ComputeSection
from regrow.engine.device import device_name, peak_device_memory
from regrow.parallel.topology import Topology
from regrow.sparse.kernels import backend_name

_CPU_INFO = Path("/proc/cpuinfo")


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
    everyone = topology.world.gather(mine)
    return {key: max(peaks[key] for peaks in everyone) for key in mine}


def _processor() -> str:
    """The maker and the instructions that PyTorch uses, by which its libraries choose their kernels."""
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    makers = [line.partition(":")[2].strip() for line in lines if line.startswith(("vendor_id", "CPU implementer"))]
    return " ".join([platform.machine(), *makers[:1], torch.backends.cpu.get_cpu_capability()])
