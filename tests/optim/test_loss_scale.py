import json

import pytest

from regrow.config.lengths import Timeline
from regrow.config.precision import PrecisionSection
from regrow.optim.loss_scale import LossScale


def loss_scale(steps=1000, **keys):
    return LossScale(PrecisionSection(**keys), Timeline(total_steps=steps, steps_per_epoch=10))


def scales_after(scale, overflows):
    seen = []
    for step, overflowed in enumerate(overflows):
        scale.update(bool(overflowed))
        seen.append(scale.at(step + 1))
    return seen


@pytest.mark.parametrize(
    ("keys", "first", "tolerant"),
    [
        ({}, 1, False),
        ({"mode": "bf16"}, 1, False),
        ({"mode": "bf16-mixed", "loss_scale": 1}, 1, False),
        ({"loss_scale": 8}, 8, True),
        ({"loss_scale": 1, "ramp_to": 8}, 1, True),
        ({"mode": "fp16", "loss_scale": 1}, 1, True),
        ({"mode": "fp16"}, 65536, True),
        ({"mode": "fp16-mixed"}, 65536, True),
    ],
)
def test_each_mode_starts_as_users_expect(keys, first, tolerant):
    scale = loss_scale(**keys)
    assert (scale.at(0), scale.tolerates_overflow) == (first, tolerant)


def test_a_fixed_scale_counts_skips_and_stays():
    scale = loss_scale(loss_scale=128)
    assert scales_after(scale, [1, 0, 1, 1]) == [128] * 4
    assert scale.skips_in_a_row == 2


def test_a_table_gives_the_latest_value_and_one_before_the_first():
    scale = loss_scale(loss_scale={5: 16, "2 epochs": 4})
    assert [scale.at(step) for step in (4, 5, 19, 20, 999)] == [1, 16, 16, 4, 4]


@pytest.mark.parametrize("keys", [{}, {"steps": 5000, "ramp_over": "100 epochs"}])
def test_a_ramp_from_16_to_128_over_100_epochs_changes_after_25_50_and_75(keys):
    scale = loss_scale(loss_scale=16, ramp_to=128, **keys)
    changes = {step: scale.at(step) for step in range(1, 2000) if scale.at(step) != scale.at(step - 1)}
    assert (scale.at(0), changes) == (16, {250: 32, 500: 64, 750: 128})


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 100])
def test_a_ramp_ends_on_its_target_however_short_the_run(steps):
    scale = loss_scale(steps, loss_scale=16, ramp_to=1000, ramp_over=50)
    assert scale.at(steps - 1) == max(map(scale.at, range(steps))) == 1000


def test_a_dynamic_scale_halves_on_overflow_and_doubles_after_a_clean_interval():
    seen = scales_after(loss_scale(mode="fp16", growth_interval=2), [1, 1, 0, 1, 0, 0, 0, 0])
    assert seen == [32768, 16384, 16384, 8192, 8192, 16384, 16384, 32768]


@pytest.mark.parametrize("max_skips", [2, 3, 10, 30])
def test_a_dynamic_scale_comes_down_from_its_ceiling_to_one_before_the_run_gives_up(max_skips):
    scale = loss_scale(mode="fp16", growth_interval=1, max_skips=max_skips)
    assert scales_after(scale, [0] * 100)[-1] == 2**24
    assert scales_after(scale, [1] * (max_skips - 1))[-1] == 1


def test_a_lone_overflow_only_halves_the_scale_under_a_low_limit():
    assert scales_after(loss_scale(mode="fp16", max_skips=3), [1, 0, 1]) == [32768, 32768, 16384]


def test_a_dynamic_scale_resumes_at_any_step():
    keys, overflows = {"mode": "fp16", "growth_interval": 3, "max_skips": 8}, [1, 1, 1, 0, 0, 0, 0, 1, 0, 0, 0]
    straight = scales_after(loss_scale(**keys), overflows)
    for stop in range(len(overflows)):
        before, after = loss_scale(**keys), loss_scale(**keys)
        scales_after(before, overflows[:stop])
        after.load_state_dict(json.loads(json.dumps(before.state_dict())))
        assert scales_after(after, overflows[stop:]) == straight[stop:]
