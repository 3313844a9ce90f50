"""Timing the phases of a step."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, get_args

import torch

from regrow.base.numbers import CPU
from regrow.distributed.topology import Topology

Phase = Literal["data", "forward", "backward", "communication", "idle", "update", "regrowth", "other"]
PHASES: tuple[Phase, ...] = get_args(Phase)

_UNTIMED = nullcontext()


class Stopwatch:
    """`with stopwatch("forward")` counts only while it is `enabled`. Each moment goes to the innermost phase."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._phases: list[Phase] = []
        self._since = 0.0
        self.enabled = False
        self.reset()

    def __call__(self, phase: Phase) -> AbstractContextManager[None]:
        return self._timing(phase) if self._phases else _UNTIMED

    def reset(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.steps = 0

    def timing_a_step(self) -> AbstractContextManager[None]:
        self.steps += self.enabled
        return self._timing("other") if self.enabled else _UNTIMED

    def wait_for_all(self) -> None:
        """Before an exchange, so that waiting for a slower process is not taken for communication."""
        if self._phases:
            with self._timing("idle"):
                self._topology.world.all_gather_object(None)

    @contextmanager
    def _timing(self, phase: Phase) -> Iterator[None]:
        self._lap()
        self._phases.append(phase)
        try:
            with torch.profiler.record_function("step" if phase == "other" else phase):
                yield
        finally:
            self._lap()
            self._phases.pop()

    def _lap(self) -> None:
        if (device := self._topology.device) != CPU:
            torch.accelerator.synchronize(device)  # or the host would only time its queueing
        before, self._since = self._since, time.perf_counter()
        if self._phases:
            self.seconds[self._phases[-1]] += self._since - before
