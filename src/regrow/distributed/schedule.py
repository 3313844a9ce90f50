"""The order in which the processes of a pipeline run their stages' forward and backward passes.

The schedules are 1F1B and GPipe (`afab`). Each stage's passes, and the transfers between them, are merged into one
global order in which everything comes after what it depends on. Each process runs its own part of that order. The
earliest unfinished action can therefore always run, even if a send blocks until its receive, so nothing deadlocks.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Kind = Literal["1f1b", "afab", "forward"]

FORWARD_SHARE = 1 / 3  # of a block's work: backward takes two products for each one in forward


@dataclass(frozen=True)
class Op:
    """One pass of one stage. `micro` counts from 0 within the replica's share."""

    backward: bool
    stage: int
    micro: int


@dataclass(frozen=True)
class Transfer:
    """The result of a pass goes to the stage that needs it. Both their processes take part."""

    of: Op

    @property
    def target(self) -> int:
        return self.of.stage + (-1 if self.of.backward else 1)


Action = Op | Transfer


def in_flight(kind: Kind, stage: int, stage_count: int, micro_count: int) -> int:
    """The most micro-batches whose forward a stage has run and whose backward it has not."""
    return min(stage_count - stage, micro_count) if kind == "1f1b" else micro_count


def idle_share(kind: Kind, stage_processes: Sequence[int], micro_count: int, stage_work: Sequence[float]) -> float:
    """The share of a step that the average process spends waiting, given each stage's work on one micro-batch."""
    clock = _Clock(stage_processes, stage_work)
    for op in _merged_order(kind, stage_processes, micro_count):
        clock.run(op)
    available = max(clock.free.values()) * len(clock.free)
    return max(1 - clock.busy / available, 0.0) if available else 0.0


@lru_cache(maxsize=64)
def process_order(kind: Kind, stage_processes: tuple[int, ...], micro_count: int, process: int) -> Sequence[Action]:
    """What `process` does, in order. Micro-batches rise within each stage and direction."""
    clock = _Clock(stage_processes, [1 / FORWARD_SHARE] * len(stage_processes))
    timed: list[tuple[float, Action]] = []
    for op in _merged_order(kind, stage_processes, micro_count):
        start, end, transfer = clock.earliest(op), clock.run(op), Transfer(op)
        here = stage_processes[op.stage] == process
        if here:
            timed.append((start, op))
        if 0 <= transfer.target < len(stage_processes) and (here or stage_processes[transfer.target] == process):
            timed.append((end, transfer))
    # A transfer comes as its pass ends, before any pass that starts then.
    return tuple(action for _, action in sorted(timed, key=lambda pair: (pair[0], isinstance(pair[1], Op))))


def _stage_order(kind: Kind, stage: int, stage_count: int, micro_count: int) -> deque[Op]:
    ahead = in_flight(kind, stage, stage_count, micro_count)
    order = deque(Op(False, stage, micro) for micro in range(ahead))
    for micro in range(micro_count if kind != "forward" else 0):
        order.append(Op(True, stage, micro))
        if micro + ahead < micro_count:
            order.append(Op(False, stage, micro + ahead))
    return order


def _merged_order(kind: Kind, stage_processes: Sequence[int], micro_count: int) -> list[Op]:
    """The order in which passes would start if all stages took equally long. Ties go to what frees memory soonest."""
    count = len(stage_processes)
    waiting = [_stage_order(kind, stage, count, micro_count) for stage in range(count)]
    clock = _Clock(stage_processes, [1 / FORWARD_SHARE] * count)
    merged = []
    while heads := [ops[0] for ops in waiting if ops]:
        op = min(heads, key=lambda op: (clock.earliest(op), not op.backward, op.micro))
        clock.run(waiting[op.stage].popleft())
        merged.append(op)
    return merged


class _Clock:
    """When each pass ends, in a simulated pipeline whose messages take no time."""

    def __init__(self, stage_processes: Sequence[int], stage_work: Sequence[float]) -> None:
        self._processes = stage_processes
        self._work = stage_work
        self._ends: dict[Op, float] = {}
        self.free = dict.fromkeys(stage_processes, 0.0)
        self.busy = 0.0

    def earliest(self, op: Op) -> float:
        """When `op` could start: never, while the neighbour's pass that feeds it has not run."""
        neighbour = op.stage + 1 if op.backward else op.stage - 1
        fed = 0.0
        if 0 <= neighbour < len(self._processes):
            fed = self._ends.get(Op(op.backward, neighbour, op.micro), float("inf"))
        return max(fed, self.free[self._processes[op.stage]])

    def run(self, op: Op) -> float:
        """Returns when it ends."""
        forward = self._work[op.stage] * FORWARD_SHARE
        duration = self._work[op.stage] - forward if op.backward else forward
        self._ends[op] = self.free[self._processes[op.stage]] = self.earliest(op) + duration
        self.busy += duration
        return self._ends[op]
