"""Cutting a model's blocks into pipeline stages. `micro_count` is always one replica's micro-batches in a step."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations, combinations_with_replacement, pairwise

import numpy as np
from numpy.typing import NDArray

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.base.wording import counted
from regrow.config.layout import LayoutSection, readable_size
from regrow.distributed.schedule import FORWARD_SHARE, in_flight

Split = tuple[range, ...]
Cuts = tuple[int, ...]  # where each stage after the first starts, as an index into the places where one may
Table = NDArray[np.float64]  # the cost of a stage, by the places where it starts and stops

_FEW_SPLITS = 5000


@dataclass(frozen=True)
class BlockCost:
    """What one block takes.

    Attributes:
        name: The block's name.
        work: Forward and backward on one micro-batch, in any unit.
        parameters: Bytes of weight, gradient and optimiser state, by name, so a tied weight counts once in a process.
        activation_bytes: What one micro-batch's forward keeps for backward.
        input_bytes: One micro-batch's input, which is all that a recomputed block keeps.
        recomputed: Whether backward runs the forward again.
    """

    name: str
    work: float
    parameters: Mapping[str, int]
    activation_bytes: int
    input_bytes: int
    recomputed: bool

    @property
    def total_work(self) -> float:
        """`work`, with the second forward of a recomputed block."""
        return self.work * (1 + FORWARD_SHARE * self.recomputed)

    @property
    def kept_bytes(self) -> int:
        """Held for each micro-batch between its forward and its backward."""
        return self.input_bytes if self.recomputed else self.activation_bytes

    @property
    def transient_bytes(self) -> int:
        """Held only during this block's own backward."""
        return self.activation_bytes if self.recomputed else 0


def given_split(names: Sequence[str], layout: LayoutSection) -> Split | None:
    """The blocks of each stage, if `layout.split` says."""
    if not layout.split:
        return None
    given = f"layout.split is {list(layout.split)}"
    if counts := [count for count in layout.split if isinstance(count, int)]:
        if sum(counts) != len(names):
            raise InputError(
                f"{given}, which adds up to {sum(counts)}, but the model's blocks number {len(names)}; give each "
                "stage's number of blocks, or the names of the blocks that start stages, in quotes if they are numbers"
            )
        return _ranges(list(accumulate(counts, initial=0)))
    for name in map(str, layout.split):
        if name not in names:
            raise InputError(f"{given}, but no block is named {name!r}; {suggest(name, names)}")
    split = _ranges([0, *(names.index(str(name)) for name in layout.split), len(names)])
    if not all(split):
        raise InputError(
            f"{given}, which leaves a stage empty; name the first block of each stage after the first, "
            f"in the model's order, which starts with {names[0]!r}"
        )
    return split


def choose_split(
    costs: Sequence[BlockCost], layout: LayoutSection, micro_count: int, unsplittable: Collection[int] = ()
) -> Split:
    """The split within `layout.memory` whose busiest process has least work. No stage starts at an `unsplittable`.

    It is the best there is, unless `layout.placement` gives a process several stages and there are too many splits to
    try: then it is one that no small move improves.
    """
    places = [0, *(index for index in range(1, len(costs)) if index not in unsplittable), len(costs)]
    _check_stage_count(layout.stage_count, len(costs), len(places) - 1)
    budget = layout.memory or math.inf

    def split_at(cuts: Cuts) -> Split:
        return _ranges([0, *(places[cut] for cut in cuts), len(costs)])

    def cost_of(cuts: Cuts) -> tuple[float, list[float]]:
        split = split_at(cuts)
        excess = max(*process_memory(costs, split, layout, micro_count), budget) if layout.memory else 0
        work = [sum(cost.total_work for cost in blocks) for blocks in _held(costs, split, layout)]
        return excess, sorted(work, reverse=True)

    cuts: Cuts = ()
    if layout.stage_count > 1:
        cuts = _balance(lambda: _stage_tables(costs, places, layout, micro_count), budget)
    if len(set(layout.stage_processes)) < layout.stage_count:
        cuts = _search(cuts, len(places) - 1, cost_of)
    needed = max(process_memory(costs, split_at(cuts), layout, micro_count))
    if needed > budget:
        raise InputError(_does_not_fit(costs, layout, needed))
    return split_at(cuts)


def process_memory(costs: Sequence[BlockCost], split: Split, layout: LayoutSection, micro_count: int) -> list[int]:
    """The bytes that each of a replica's processes holds at its peak."""
    memory = []
    for blocks in _held(costs, split, layout):
        parameters = {name: size for cost in blocks for name, size in cost.parameters.items()}
        memory.append(sum(parameters.values()) + max(cost.transient_bytes for cost in blocks))
    for stage, (indices, process) in enumerate(zip(split, layout.stage_processes, strict=True)):
        waiting = in_flight(layout.schedule, stage, len(split), micro_count)
        memory[process] += waiting * sum(costs[index].kept_bytes for index in indices)
    return memory


def _ranges(bounds: Sequence[int]) -> Split:
    return tuple(range(start, stop) for start, stop in pairwise(bounds))


def _held(costs: Sequence[BlockCost], split: Split, layout: LayoutSection) -> list[list[BlockCost]]:
    """The blocks of each process."""
    held: list[list[BlockCost]] = [[] for _ in set(layout.stage_processes)]
    for indices, process in zip(split, layout.stage_processes, strict=True):
        held[process] += costs[indices.start : indices.stop]
    return held


def _stage_tables(
    costs: Sequence[BlockCost], places: list[int], layout: LayoutSection, micro_count: int
) -> Iterator[tuple[Table, Table]]:
    """Each stage's work and memory, infinite where it would be empty.

    A stage that shares its process is charged as if the others there were like it.
    """
    size = len(costs) + 1
    # Entry [i, j] starts as what block j - 1 adds to a stage that begins with block i.
    work, kept, transient, parameters = np.zeros((4, size, size))
    last_holder: dict[str, int] = {}
    for index, cost in enumerate(costs):
        column = np.s_[: index + 1, index + 1]
        work[column], kept[column], transient[column] = cost.total_work, cost.kept_bytes, cost.transient_bytes
        for name, size_in_bytes in cost.parameters.items():
            parameters[last_holder.get(name, -1) + 1 : index + 1, index + 1] += size_in_bytes
            last_holder[name] = index
    allowed = np.ix_(places, places)
    empty = np.where(np.tri(len(places), dtype=bool), np.inf, 0)
    work, kept = work.cumsum(1)[allowed] + empty, kept.cumsum(1)[allowed]
    fixed = (parameters.cumsum(1) + np.maximum.accumulate(transient, 1))[allowed] + empty
    for stage, process in enumerate(layout.stage_processes):
        sharing = layout.stage_processes.count(process)
        waiting = in_flight(layout.schedule, stage, layout.stage_count, micro_count)
        yield sharing * work, sharing * (fixed + waiting * kept)


def _balance(stages: Callable[[], Iterator[tuple[Table, Table]]], budget: float) -> Cuts:
    """The cuts that minimise the busiest stage's work within the budget. If none fits, those that need least memory."""
    budget = max(budget, _cheapest((memory for _, memory in stages()), np.maximum)[0])

    def fitting() -> Iterator[Table]:
        return (np.where(memory <= budget, work, np.inf) for work, memory in stages())

    busiest = _cheapest(fitting(), np.maximum)[0]
    # Many splits share the busiest stage. The least sum of squares evens out the rest.
    return _cheapest((np.where(work <= busiest, work**2, np.inf) for work in fitting()), np.add)[1]


def _cheapest(tables: Iterator[Table], combine: Callable[[Table, Table], Table]) -> tuple[float, Cuts]:
    """The least combined cost of stages that cover all blocks, and its cuts, by dynamic programming."""
    best, starts = next(tables)[0], []
    for table in tables:
        options = combine(best[:, None], table)
        best = options.min(0)
        starts.append(options.argmin(0))
    cuts = [-1]
    for start in reversed(starts):
        cuts.insert(0, int(start[cuts[0]]))
    return float(best[-1]), tuple(cuts[:-1])


def _search(cuts: Cuts, end: int, cost_of: Callable[[Cuts], tuple[float, list[float]]]) -> Cuts:
    """Try all cuts between 0 and `end` if they are few. Otherwise improve `cuts` by local search."""
    if math.comb(end - 1, len(cuts)) <= _FEW_SPLITS:
        return min([cuts, *combinations(range(1, end), len(cuts))], key=cost_of)
    while (better := min([cuts, *_neighbours(cuts, end)], key=cost_of)) != cuts:
        cuts = better
    return cuts


def _neighbours(cuts: Cuts, end: int) -> Iterator[Cuts]:
    """Shifting a run of cuts together moves work from one stage to any other."""
    for first, last in combinations_with_replacement(range(len(cuts)), 2):
        for shift in (-4, -1, 1, 4):
            moved = tuple(cut + shift * (first <= index <= last) for index, cut in enumerate(cuts))
            if all(_ranges([0, *moved, end])):
                yield moved


def _check_stage_count(stages: int, blocks: int, pieces: int) -> None:
    if stages > blocks:
        raise InputError(
            f"the layout has {stages} stages, but the model has only {counted(blocks, 'block')}; "
            "use fewer stages, or make the model an nn.Sequential or give Task.blocks"
        )
    if stages > pieces:
        raise InputError(
            f"the layout has {stages} stages, but some of the model's {blocks} blocks must stay together, "
            f"which allows at most {pieces}; use fewer stages"
        )


def _does_not_fit(costs: Sequence[BlockCost], layout: LayoutSection, needed: int) -> str:
    hints = {
        "more stages": layout.stage_count < len(costs),
        "layout.recompute": any(cost.kept_bytes > cost.input_bytes for cost in costs),
        "layout.schedule 1f1b": layout.schedule != "1f1b",
        "layout.shard_optimizer": (layout.replicas or 1) > 1 and not layout.shard_optimizer,
    }
    return (
        f"layout.memory is {readable_size(layout.memory or 0)}, but the smallest split found "
        f"needs {readable_size(needed)} in one process; raise it, or try "
        + "".join(f"{hint}, " for hint, helps in hints.items() if helps)
        + "a smaller batch.micro"
    )
