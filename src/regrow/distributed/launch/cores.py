"""How many threads to use, and whether they fit the machine."""

import os
from pathlib import Path

import psutil

from regrow.base.wording import counted
from regrow.distributed.launch.launchers import find_launcher

_MOST_THREADS = 8
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def default_threads() -> int:
    """The machine's physical cores, at most 8. It decides bits, so neither the layout nor core binding changes it."""
    return min(_physical_cores(), _MOST_THREADS)


def advice(threads: int, local_size: int) -> str | None:
    """What would be faster, if this host's processes ask for more cores than there are or leave half of them idle."""
    cores, wanted = _usable_cores(local_size), threads * local_size
    use = f"{counted(local_size, 'process', 'es')} x {counted(threads, 'thread')} on {counted(cores, 'core')}"
    if local_size > cores:
        return f"{use}: fewer processes on this host would be faster"
    if wanted > cores:
        return f"{use}: --compute.threads {cores // local_size} would be faster, though it changes the last bits"
    if 2 * wanted <= cores:
        return f"{use} leaves {cores - wanted} idle: more layout.replicas would use them, with the same bits"
    return None


def wait_policy(threads: int, local_size: int) -> dict[str, str]:
    """Variables that stop idle OpenMP threads from spinning on cores that others need. Read when PyTorch loads."""
    if threads * local_size <= _usable_cores(local_size) or "OMP_WAIT_POLICY" in os.environ:
        return {}
    return {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "0", "KMP_BLOCKTIME": "0"}


def _physical_cores() -> int:
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _usable_cores(local_size: int) -> int:
    """The cores that the job's processes on this host have between them."""
    limits = [_physical_cores()]
    if hasattr(os, "sched_getaffinity"):
        launcher = find_launcher()
        bound_apart = launcher is not None and launcher.name in ("mpirun", "srun")
        limits.append(len(os.sched_getaffinity(0)) * (local_size if bound_apart else 1))
    if _CPU_QUOTA.exists():
        quota, period = _CPU_QUOTA.read_text().split()
        if quota != "max":
            limits.append(max(int(quota) // int(period), 1))
    return min(limits)
