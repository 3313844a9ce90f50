"""What decides a run's last bits besides its settings."""

import platform
from pathlib import Path

import torch

from regrow.sparse.kernels import backend_name

_CPU_INFO = Path("/proc/cpuinfo")


def describe_machine() -> dict[str, str]:
    return {"torch": str(torch.__version__), "processor": _processor(), "kernels": backend_name()}


def _processor() -> str:
    """The maker and the instructions that PyTorch uses, by which its libraries choose their kernels."""
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    makers = [line.partition(":")[2].strip() for line in lines if line.startswith(("vendor_id", "CPU implementer"))]
    return " ".join([platform.machine(), *makers[:1], torch.backends.cpu.get_cpu_capability()])
