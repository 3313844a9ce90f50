"""Learning rates as pure functions of the step, so that a resumed run has nothing to restore."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping

from regrow.config.lengths import Timeline
from regrow.config.optimizer import OptimizerSection
from regrow.config.schedule import ScheduleSection

_STEP_GAMMA = 0.1


def rate_schedule(
    schedule: ScheduleSection, optimizer: OptimizerSection, timeline: Timeline, batch_size: int
) -> Callable[[int], float]:
    """The learning rate of each 0-based step."""
    decay = _decay(schedule, optimizer.lr, timeline)
    warmup, origin = timeline.steps(schedule.warmup), _origin(schedule, timeline)
    stair = timeline.steps(schedule.staircase or 1)
    multiple = batch_size if schedule.per_sample else 1

    def rate(step: int) -> float:
        ramp = min(1.0, (step + 1) / (warmup + 1))
        time = 0 if step < warmup and schedule.warmup_mode == "shift" else step - origin
        return decay(time - time % stair) * ramp * multiple

    return rate


def floor_step(schedule: ScheduleSection, timeline: Timeline) -> int | None:
    """The first step from which the rate stays at `end`, which may lie past the run's last. None if it has no `end`."""
    if schedule.name == "linear":
        arrival = _linear_keys(schedule, timeline)[-1]
    elif schedule.name in ("cosine", "polynomial"):
        arrival = _duration(schedule, timeline)
    else:
        return None
    stair = timeline.steps(schedule.staircase or 1)
    return max(_origin(schedule, timeline) + math.ceil(arrival / stair) * stair, timeline.steps(schedule.warmup))


def table_lookup(table: Mapping[int | str, float], timeline: Timeline, before: float) -> Callable[[int], float]:
    """A function from a step to the value at the latest time up to it, or `before` ahead of the first."""
    # In a short run "10%" and "12%" may fall on one step. The amount then decides, and never the order of the keys.
    times = sorted(table, key=lambda time: (timeline.steps(time), float(str(time).rstrip("% epochs")), str(time)))
    steps = [timeline.steps(time) for time in times]
    values = [before, *(table[time] for time in times)]
    return lambda step: values[bisect_right(steps, step)]


def _origin(schedule: ScheduleSection, timeline: Timeline) -> int:
    """The step that the decay counts from. Keys and milestones are absolute, so a warm-up does not move them."""
    shifted = schedule.warmup_mode == "shift" and schedule.name not in ("step", "table", "linear")
    return timeline.steps(schedule.warmup) if shifted else 0


def _duration(schedule: ScheduleSection, timeline: Timeline) -> int:
    return timeline.steps(schedule.duration or max(timeline.total_steps - _origin(schedule, timeline), 1))


def _linear_keys(schedule: ScheduleSection, timeline: Timeline) -> range:
    first = timeline.steps(schedule.warmup)
    return range(first, max(timeline.total_steps, first + 1), timeline.steps(schedule.interval))


def _decay(schedule: ScheduleSection, lr: float, timeline: Timeline) -> Callable[[int], float]:
    """The rate without warm-up or staircase, by steps since the origin."""
    end, duration, gamma = schedule.end, _duration(schedule, timeline), schedule.gamma or _STEP_GAMMA
    match schedule.name:
        case "constant":
            return lambda time: lr
        case "cosine":
            return lambda time: end + (lr - end) * (1 + math.cos(math.pi * min(time / duration, 1))) / 2
        case "polynomial":
            return lambda time: end + (lr - end) * (1 - min(time / duration, 1)) ** schedule.power
        case "step":
            milestones = sorted(map(timeline.steps, schedule.milestones))
            return lambda time: lr * gamma ** bisect_right(milestones, time)
        case "exponential":
            return lambda time: lr * gamma ** (time / timeline.steps_per_epoch)
        case "table":
            return table_lookup(schedule.table, timeline, before=lr)
        case "linear":
            later_keys = _linear_keys(schedule, timeline)[1:]
            return lambda time: lr + (end - lr) * (bisect_right(later_keys, time) / max(len(later_keys), 1))
