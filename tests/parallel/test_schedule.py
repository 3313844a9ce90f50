import random
from collections import deque
from itertools import accumulate

import pytest

from regrow.parallel.schedule import Op, idle_share, in_flight, process_order


def spelled(ops):
    return " ".join(f"{'FB'[op.backward]}{op.micro}" for op in ops)


@pytest.mark.parametrize(
    ("kind", "stages", "process", "expected"),
    [
        ("1f1b", 1, 0, "F0 B0 F1 B1 F2 B2 F3 B3"),
        ("1f1b", 3, 0, "F0 F1 F2 B0 F3 B1 B2 B3"),
        ("1f1b", 3, 1, "F0 F1 B0 F2 B1 F3 B2 B3"),
        ("1f1b", 3, 2, "F0 B0 F1 B1 F2 B2 F3 B3"),
        ("afab", 3, 1, "F0 F1 F2 F3 B0 B1 B2 B3"),
        ("forward", 3, 1, "F0 F1 F2 F3"),
    ],
)
def test_a_stage_on_its_own_process_runs_the_textbook_order(kind, stages, process, expected):
    assert spelled(process_order(kind, tuple(range(stages)), 4, process)) == expected


def placements():
    draw = random.Random(0)
    for stages in range(1, 9):
        yield tuple(range(stages))
        yield (0,) * stages
        yield tuple(min(stage, stages - 1 - stage) for stage in range(stages))
        for _ in range(3):
            drawn = [draw.randrange(4) for _ in range(stages)]
            yield tuple(sorted(set(drawn)).index(process) for process in drawn)


def needs(op, stages):
    if not op.backward:
        return {Op(False, op.stage - 1, op.micro)} if op.stage else set()
    return {Op(False, op.stage, op.micro)} | ({Op(True, op.stage + 1, op.micro)} if op.stage < stages - 1 else set())


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 32])
@pytest.mark.parametrize("kind", ["1f1b", "afab", "forward"])
def test_no_placement_deadlocks_and_every_pass_runs_once_in_rising_order(kind, count):
    for placement in placements():
        queues = {process: deque(process_order(kind, placement, count, process)) for process in placement}
        assert all(placement[op.stage] == process for process, queue in queues.items() for op in queue)
        done, order = set(), []
        while any(queues.values()):
            ready = [queue for queue in queues.values() if queue and needs(queue[0], len(placement)) <= done]
            assert ready, f"deadlock under {placement}"
            order += [queue.popleft() for queue in ready]
            done.update(order[-len(ready) :])
        for stage in range(len(placement)):
            ops = [op for op in order if op.stage == stage]
            assert [op.micro for op in ops if not op.backward] == list(range(count))
            assert [op.micro for op in ops if op.backward] == list(range(0 if kind == "forward" else count))
            peak = max(accumulate((-1 if op.backward else 1 for op in ops), initial=0))
            assert peak == in_flight(kind, stage, len(placement), count)


@pytest.mark.parametrize("kind", ["1f1b", "afab", "forward"])
@pytest.mark.parametrize(("stages", "count"), [(1, 4), (2, 8), (4, 2), (8, 32)])
def test_equal_stages_idle_for_the_usual_bubble(kind, stages, count):
    bubble = (stages - 1) / (count + stages - 1)
    assert idle_share(kind, tuple(range(stages)), count, [5.0] * stages) == pytest.approx(bubble)


def test_the_slowest_stage_sets_the_pace():
    # The second stage waits 1 for its first input and works for 4 x 9; the first then needs 2 for its last backward.
    assert idle_share("1f1b", (0, 1), 4, [3, 9]) == pytest.approx(1 - 4 * (3 + 9) / (2 * 39))


def test_one_process_never_idles_and_neither_does_an_empty_step():
    assert idle_share("1f1b", (0, 0, 0), 4, [1, 2, 3]) == pytest.approx(0)
    assert idle_share("1f1b", (0, 1), 0, [1, 1]) == 0
