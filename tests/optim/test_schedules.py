import pytest

from regrow.config.lengths import Timeline
from regrow.config.optimizer import OptimizerSection
from regrow.config.schedule import ScheduleSection
from regrow.optim.schedules import floor_step, rate_schedule

TIMELINE = Timeline(total_steps=200, steps_per_epoch=10)
TABLE = {0: 1e-10, 500: 1e-9, 1000: 1e-8, 1200: 5e-9, 1800: 6.25e-10}


def schedule(lr, **keys):
    return rate_schedule(ScheduleSection(**keys), OptimizerSection(lr=lr), TIMELINE, batch_size=32)


@pytest.mark.parametrize(
    ("lr", "keys", "expected"),
    [
        (0.1, {}, {0: 0.1, 199: 0.1}),
        (0.1, {"per_sample": True}, {7: 3.2}),
        (0.1, {"name": "cosine"}, {0: 0.1, 100: 0.05, 200: 0, 300: 0}),
        (0.1, {"name": "cosine", "end": 0.02}, {0: 0.1, 100: 0.06, 300: 0.02}),
        (0.1, {"name": "cosine", "duration": 100, "staircase": 10}, {9: 0.1, 10: 0.0975528258, 19: 0.0975528258}),
        (0.1, {"name": "polynomial", "end": 0.001, "power": 2}, {100: 0.02575, 250: 0.001}),
        (1, {"name": "step", "milestones": ["50%", "3 epochs"]}, {29: 1, 30: 0.1, 99: 0.1, 100: 0.01}),
        (1, {"name": "step", "milestones": 5, "gamma": 0.5}, {4: 1, 5: 0.5}),
        (1, {"name": "exponential", "gamma": 0.25}, {0: 1, 5: 0.5, 20: 0.0625}),
        (1, {"name": "exponential", "gamma": 0.25, "staircase": "1 epoch"}, {9: 1, 10: 0.25, 19: 0.25}),
        (1, {"name": "table", "table": TABLE}, {0: 1e-10, 250: 1e-10, 750: 1e-9, 1250: 5e-9}),
        (1, {"name": "table", "table": {"4 epochs": 0.2, "2 epochs": 0.5}}, {19: 1, 20: 0.5, 40: 0.2}),
        (1, {"name": "table", "table": {"10%": 0.2, "9.9%": 0.5}}, {19: 1, 20: 0.2}),
        (1, {"name": "table", "table": {5: 0.5}, "per_sample": True}, {0: 32, 5: 16}),
        (1, {"name": "linear", "end": 1e-7, "interval": 16}, {15: 1, 20: 0.916666675, 192: 1e-7, 199: 1e-7}),
        (0.03, {"name": "linear", "end": 1e-7, "warmup": 10, "interval": 2}, {40: 0.0252127819}),
        (8e-4, {"name": "linear", "end": 1e-7, "warmup": 30, "interval": 50}, {60: 8e-4}),
        (1, {"name": "linear", "interval": 500}, {0: 1, 199: 1}),
    ],
)
def test_worked_rates(lr, keys, expected):
    rate = schedule(lr, **keys)
    assert {step: rate(step) for step in expected} == pytest.approx(expected, rel=1e-8, abs=1e-18)


@pytest.mark.parametrize(
    ("lr", "keys", "expected"),
    [
        (0.1, {"name": "cosine", "duration": 100}, {0: 0.0047619048, 20: 0.1, 70: 0.05}),
        (0.1, {"name": "cosine", "duration": 100, "warmup_mode": "mask"}, {10: 0.0510990992, 50: 0.05}),
        (0.1, {"name": "cosine"}, {110: 0.05, 200: 0}),
        (0.1, {"name": "cosine", "warmup_mode": "mask"}, {100: 0.05}),
        (0.1, {"name": "cosine", "warmup": 999}, {199: 0.02}),
        (
            2e-4,
            {"name": "polynomial", "end": 8e-6, "power": 0.5, "warmup": 1000, "duration": 10_000},
            {6000: 1.43764502e-4},
        ),
        (1, {"name": "exponential", "gamma": 0.5}, {20: 1, 30: 0.5}),
        (1, {"name": "step", "milestones": [30]}, {29: 1, 30: 0.1}),
        (1, {"name": "table", "table": {5: 0.5, 30: 0.1}}, {6: 1 / 3, 20: 0.5, 30: 0.1}),
        (1, {"name": "table", "table": {5: 0.5}, "warmup_mode": "mask"}, {6: 0.5 / 3}),
    ],
)
def test_worked_warm_ups(lr, keys, expected):
    rate = schedule(lr, **{"warmup": 20, **keys})
    assert {step: rate(step) for step in expected} == pytest.approx(expected, rel=1e-8, abs=1e-18)


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "cosine"},
        {"name": "cosine", "duration": 100, "warmup": 20},
        {"name": "cosine", "duration": 100, "warmup": 20, "warmup_mode": "mask"},
        {"name": "cosine", "duration": 10, "warmup": 20, "warmup_mode": "mask"},
        {"name": "polynomial", "duration": 95, "staircase": 10, "warmup": 3},
        {"name": "linear", "interval": 16, "warmup": 10},
    ],
)
def test_the_floor_step_is_where_the_rate_stops_changing(keys):
    rate = schedule(1, end=0.25, **keys)
    last_change = max(step for step in range(400) if rate(step) != 0.25)
    assert floor_step(ScheduleSection(end=0.25, **keys), TIMELINE) == last_change + 1


def test_a_constant_rate_has_no_floor():
    assert floor_step(ScheduleSection(warmup=5), TIMELINE) is None
