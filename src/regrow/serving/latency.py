"""How long a trained model takes over its requests, measured the same way for every task."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from regrow.base.errors import InputError


class Stopwatch:
    """Only the time inside requests counts: not loading the model, reading files or waiting for input."""

    def __init__(self) -> None:
        self._seconds: list[float] = []
        self._served: Counter[str] = Counter()

    @contextmanager
    def request(self, count: int, unit: str) -> Iterator[None]:
        """One request, for `count` of a `unit` such as "tokens"."""
        start = time.perf_counter()
        yield
        self._seconds.append(time.perf_counter() - start)
        self._served[unit] += count

    def report(self) -> dict[str, Any]:
        if not self._seconds:
            raise InputError("there was no input; give some after the model's path, or `-` and a line each on stdin")
        throughput = {f"{unit}_per_second": count / sum(self._seconds) for unit, count in self._served.items()}
        return throughput | {"latency_ms": latency_summary([1000 * seconds for seconds in self._seconds])}


def latency_summary(latencies: Sequence[float]) -> dict[str, float]:
    percentiles = {f"p{share:g}": float(np.percentile(latencies, share)) for share in (50, 99, 99.9)}
    return {"mean": float(np.mean(latencies)), "min": min(latencies), "max": max(latencies), **percentiles}
