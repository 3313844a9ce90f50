import math

import pytest

from regrow import InputError
from regrow.sparse.regrowth.schedule import RegrowthSchedule


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, {0: 1, 25: 0.8535533906, 50: 0.5, 75: 0.1464466094, 100: 0, 150: 0}),
        ({"delay": 20}, {19: 0, 20: 1, 60: 0.5}),
        ({"period": 0.25}, {50: 0.8535533906, 100: 0}),
        ({"phase": math.pi / 2}, {25: 0.1464466094}),
        ({"until": 0.5}, {25: 0.5, 50: 0}),
        ({"until": 0.55, "period": 0.25}, {55: 0}),  # 0.55 x 100 is a little over 55 in floats
    ],
)
def test_the_factor_follows_the_cosine(settings, factors):
    schedule = RegrowthSchedule(100, **settings)
    assert {t: schedule.factor(t) for t in factors} == pytest.approx(factors, abs=1e-9)


def test_the_count_is_rounded_up_twice_and_capped():
    schedule = RegrowthSchedule(50, ratio=0.3)
    assert [schedule.count(t, 1000, 9000) for t in (1, 10, 25, 40, 49, 50)] == [300, 272, 150, 29, 1, 0]
    assert schedule.count(1, 1000, 53) == 53
    assert RegrowthSchedule(50, ratio=0.07).count(0, 100, 900) == 7


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [20, 40, 60, 80]),
        ({"until": 0.61, "delay": 21}, [40, 60]),
        ({"until": 0.4}, [20]),
        ({"ratio": 0}, []),
        ({"delay": 100}, []),
    ],
)
def test_regrowth_is_due_after_every_so_many_completed_steps(settings, steps):
    schedule = RegrowthSchedule(100, every=20, **settings)
    assert [t for t in range(200) if schedule.due(t)] == steps
    assert schedule.last_step == max(steps, default=0)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("total_steps", 0),
        ("every", 0.5),
        ("ratio", 30),
        ("ratio", None),
        ("until", 0),
        ("delay", -1),
        ("phase", math.nan),
        ("period", 0),
    ],
)
def test_a_setting_out_of_range_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=f"{key} is {value}; give"):
        RegrowthSchedule(**{"total_steps": 100, key: value})
