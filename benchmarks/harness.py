"""What the benchmarks share. Machines differ and drift, so peers are timed in turns and reported as ratios."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from regrow.sparse.kernels import backend_name

K = TypeVar("K")
S = TypeVar("S")


def time_interleaved(
    peers: Mapping[K, Callable[[], object]],
    *,
    rounds: int = 7,
    calls: int = 1,
    summary: Callable[[list[float]], S] = min,
) -> dict[K, S]:
    """Seconds a call for each peer. After a call to warm up, they take `rounds` turns of `calls` calls each."""
    samples: dict[K, list[float]] = {name: [] for name in peers}
    for run in peers.values():
        run()
    for _ in range(rounds):
        for name, run in peers.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: summary(seconds) for name, seconds in samples.items()}


def machine_line() -> str:
    """The hardware and software that a figure belongs to."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(names, platform.machine())}, {os.cpu_count()} CPUs, {platform.system()}, "
        f"PyTorch {torch.__version__}, {backend_name()} kernels"
    )


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
