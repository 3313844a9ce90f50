import random
from collections import deque
from itertools import accumulate

import pytest

from regrow.distributed.schedule import Op, Transfer, idle_share, in_flight, process_order


def spelled(ops):
    return " ".join(f"{'FB'[op.backward]}{op.micro}" for op in ops if isinstance(op, Op))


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


def needs(action, stages):
    if isinstance(action, Transfer):
        return {action.of}
    feeder = action.stage + (1 if action.backward else -1)
    fed = {Transfer(Op(action.backward, feeder, action.micro))} if 0 <= feeder < stages else set()
    return fed | ({Op(False, action.stage, action.micro)} if action.backward else set())


def run_blocking(kind, placement, count):
    """The passes in the order that they run where a transfer holds up both its processes until both have reached it."""
    queues = {process: deque(process_order(kind, placement, count, process)) for process in placement}
    done = {}
    while heads := {process: queue[0] for process, queue in queues.items() if queue}:
        before = len(done)
        for action in set(heads.values()):
            stages = (action.stage,) if isinstance(action, Op) else (action.of.stage, action.target)
            processes = {placement[stage] for stage in stages}
            if all(heads.get(process) == action for process in processes):
                assert needs(action, len(placement)) <= done.keys()
                done[action] = [queues[process].popleft() for process in processes]
        assert len(done) > before, f"deadlock under {placement} with {count} micro-batches"
    return [action for action in done if isinstance(action, Op)]


@pytest.mark.parametrize("stages", [1, 2, 3, 4, 5, *(pytest.param(n, marks=pytest.mark.slow) for n in (6, 7, 8))])
@pytest.mark.parametrize("kind", ["1f1b", "afab", "forward"])
def test_sends_and_receives_that_block_in_order_never_deadlock(kind, stages):
    for count in range(1, 33):
        assert len(run_blocking(kind, tuple(range(stages)), count)) == stages * count * (1 if kind == "forward" else 2)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 32])
@pytest.mark.parametrize("kind", ["1f1b", "afab", "forward"])
def test_no_placement_deadlocks_and_every_pass_runs_once_in_rising_order(kind, count):
    for placement in placements():
        order = run_blocking(kind, placement, count)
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
