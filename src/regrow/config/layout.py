"""The `compute` section, which decides the rounding, and the `layout` section, which decides speed and memory only."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, NonNegativeInt, PositiveInt, model_validator

from regrow.config.section import Names, OneOrMore, Section

_MOST_STAGES = 10_000


def readable_size(size: int) -> str:
    """Bytes as `layout.memory` takes them, such as `1.5 GiB`."""
    return ByteSize(size).human_readable(separator=" ")


def _check_device(value: Any) -> Any:
    if value == "mps":
        raise ValueError("regrow has no kernels for Apple's GPUs; give cpu or auto")
    if str(value).startswith("cuda:"):
        raise ValueError("each process takes the next GPU; give cuda, and choose GPUs with CUDA_VISIBLE_DEVICES")
    return value


class ComputeSection(Section):
    """What does the arithmetic. A change here changes the last bits of the weights."""

    device: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(_check_device)] = "auto"
    """Where the model runs. `auto` is a CUDA GPU where there is one, and otherwise the CPU."""
    threads: PositiveInt | None = None
    """Threads in each process. By default the machine's physical cores, at most 8, whatever the layout."""
    compile: bool = False
    """Run each block through `torch.compile`."""
    exact: bool = True
    """Sum gradients in one fixed order. Off, a step needs less memory, and the bits depend on the layout."""


class LayoutSection(Section):
    """How the work is shared among processes. Nothing here changes the weights."""

    replicas: PositiveInt | None = None
    """Copies of the model that share each step's micro-batches. By default 1, or as many as a launcher has room for."""
    stages: Annotated[PositiveInt, Field(le=_MOST_STAGES)] | None = None
    """Pipeline stages in each replica. By default 1, or as many as `split` or `placement` describes."""
    split: Annotated[tuple[PositiveInt, ...] | tuple[str, ...], OneOrMore] = ()
    """The number of blocks in each stage, or the name of the first block of each stage after the first."""
    placement: Annotated[tuple[NonNegativeInt, ...], OneOrMore] = ()
    """Which of a replica's processes runs each stage, such as [0, 1, 0]. By default each stage has its own."""
    memory: ByteSize | None = None
    """What the planner may put in one process when it chooses the split, such as `8 GiB`."""
    schedule: Literal["1f1b", "afab"] = "1f1b"
    """The order of a stage's work: one forward then one backward, or all forwards then all backwards."""
    shard_optimizer: bool = False
    """Each replica keeps the optimiser state of its own share of the parameters."""
    offload_optimizer: bool = False
    """On a GPU, keep the optimiser's state in host memory between updates."""
    host_embedding: bool = False
    """On a GPU, keep embedding tables that are not being trained in host memory, and send only the rows looked up."""
    compile_cache: Path | None = None
    """Where compiled blocks are kept between runs. By default in regrow's cache."""
    recompute: bool | Names = False
    """Compute activations again in backward instead of keeping them: all blocks, or those of these names or types."""
    workers: NonNegativeInt = 0
    """Processes that load data for each training process."""
    prefetch: PositiveInt = 2
    """Steps that the workers load ahead."""
    worker_start: Literal["fork", "spawn"] | None = None
    """How workers start. By default `fork` on Linux and `spawn` elsewhere."""
    restarts: NonNegativeInt = 0
    """How many times a failed run is brought back from its last checkpoint."""
    timeout: Annotated[float, Field(ge=1, le=86_400)] = 180
    """Seconds that a process may be frozen or cut off before the job ends. One that is only busy does not count."""

    @property
    def stage_count(self) -> int:
        return next(iter(self._stage_counts().values()), 1)

    @property
    def stage_processes(self) -> tuple[int, ...]:
        """For each stage, which of a replica's processes runs it."""
        return self.placement or tuple(range(self.stage_count))

    @property
    def process_count(self) -> int:
        """How many processes regrow starts, where no launcher has."""
        return (self.replicas or 1) * len(set(self.stage_processes))

    def _stage_counts(self) -> dict[str, int]:
        by_name = bool(self.split) and isinstance(self.split[0], str)
        counts = {"stages": self.stages, "split": len(self.split) + by_name, "placement": len(self.placement)}
        return {key: count for key, count in counts.items() if count}

    @model_validator(mode="after")
    def _stages_agree(self) -> Self:
        counts = self._stage_counts()
        if len(set(counts.values())) > 1:
            given = ", ".join(f"layout.{key} gives {count}" for key, count in counts.items())
            raise ValueError(f"the number of stages must agree, but {given}")
        if set(self.placement) != set(range(len(set(self.placement)))):
            raise ValueError(f"placement {list(self.placement)} leaves a process out; number them from 0, with no gaps")
        return self
