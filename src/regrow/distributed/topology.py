"""Where a process stands among the others: which replica it belongs to, and which stages it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.numbers import CPU
from regrow.base.wording import counted
from regrow.config.identity import differences


@dataclass(frozen=True)
class Topology:
    """One process's view of the layout. Its rank in the world is `replicas.rank * pipeline.size + pipeline.rank`.

    Attributes:
        world: Every process of the job.
        replicas: The processes that run the same stages as this one, one from each replica.
        pipeline: The processes of this replica.
        stage_processes: For each stage, the member of `pipeline` that runs it.
        local_size: How many of the job's processes are on this host.
        local_rank: This process's place among those.
        device: Where it computes.
    """

    world: Group = field(default_factory=Group)
    replicas: Group = field(default_factory=Group)
    pipeline: Group = field(default_factory=Group)
    stage_processes: tuple[int, ...] = (0,)
    local_size: int = 1
    local_rank: int = 0
    device: torch.device = CPU

    @property
    def stages(self) -> tuple[int, ...]:
        """The stages that this process runs."""
        return tuple(stage for stage, process in enumerate(self.stage_processes) if process == self.pipeline.rank)

    @property
    def gpu(self) -> torch.device | None:
        return None if self.device.type == "cpu" else self.device

    def share(self, micro_count: int) -> range:
        """This replica's micro-batches. The first replicas take one more when they do not divide evenly."""
        each, extra = divmod(micro_count, self.replicas.size)
        rank = self.replicas.rank
        return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))

    def describe(self) -> str:
        """Such as `2 replicas x 3 stages on 6 processes`."""
        stages = len(self.stage_processes)
        text = f"{counted(self.replicas.size, 'replica')} x {counted(stages, 'stage')}"
        if self.stage_processes != tuple(range(stages)):
            text += f" placed {list(self.stage_processes)}"
        text += f" on {counted(self.world.size, 'process', 'es')}"
        return text if self.local_size == self.world.size else f"{text}, {self.local_size} on this host"


def require_agreement(world: Group, what: str, mine: Mapping[str, Any], hint: str) -> None:
    first, *others = world.all_gather_object(mine)
    for rank, other in enumerate(others, 1):
        if changed := differences(first, other):
            raise InputError(f"ranks 0 and {rank} do not have the same {what} ({changed[0]:.200}); {hint}")
