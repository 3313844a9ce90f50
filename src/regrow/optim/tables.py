"""Values that change at stated times, for rates and loss scales."""

from bisect import bisect_right
from collections.abc import Callable, Mapping

from regrow.config.lengths import Timeline


def table_lookup(table: Mapping[int | str, float], timeline: Timeline, before: float) -> Callable[[int], float]:
    """A function from a step to the value at the latest time up to it, or `before` ahead of the first."""
    # In a short run "10%" and "12%" may fall on one step. The amount then decides, and never the order of the keys.
    times = sorted(table, key=lambda time: (timeline.steps(time), float(str(time).rstrip("% epochs")), str(time)))
    steps = [timeline.steps(time) for time in times]
    values = [before, *(table[time] for time in times)]
    return lambda step: values[bisect_right(steps, step)]
