import json
import math

import pytest
import torch
from run_cases import checkpoint_at, make_run, saved

from regrow.base.errors import InputError
from regrow.jobs.compare import compare

CONFIG = {
    "task": "image",
    "data": {"path": ["here"]},
    "optimizer": {"lr": 0.1},
    "compute": {"threads": 2, "exact": True},
    "layout": {"replicas": 1},
    "log": {"window": 1},
}
STATE = {
    "data": {"train": "abc"},
    "machine": {"torch": "2.13.0", "processor": "Xeon", "device": "cpu", "kernels": "avx512"},
}


def at(step, last=4.0, config=None, state=None, **changes):
    model = {f"blocks.{index}": torch.tensor([math.nan, 8.0, last if index > 1 else 0]) for index in (1, 2, 10)}
    fields = {"model": model, "config": CONFIG | (config or {}), "state": STATE | (state or {})}
    return checkpoint_at(step, **fields | changes)


def losses(*values, seconds=1.0):
    return [{"step": 5 * (i + 1), "train": {"loss": loss, "seconds": seconds}} for i, loss in enumerate(values)]


@pytest.fixture
def pair(tmp_path):
    return lambda a, b: compare(make_run(tmp_path / "a", a), make_run(tmp_path / "b", b))


def test_equal_runs_are_the_same_whatever_their_layout_and_timing(tmp_path):
    a = make_run(tmp_path / "a", at(10), at(15), at(20), records=losses(4, 3, 2, 1))
    b = make_run(tmp_path / "b", at(20, config={"layout": {"replicas": 2}}), records=losses(4, 3, 2, 1, seconds=2))
    same = {"same": True, "same_at": 20, "step": None, "tensor": None, "causes": []}
    assert compare(a, b) == compare(saved(a, 20), str(b)) == same


def test_the_first_checkpoint_and_tensor_that_differ_are_named_with_the_size(tmp_path):
    a = make_run(tmp_path / "a", at(10), at(20), at(30))
    found = compare(a, make_run(tmp_path / "b", at(10), at(20, 4.5), at(30, 7.0)))
    assert (found["same"], found["same_at"], found["step"]) == (False, 10, 20)
    assert found["tensor"] == {
        "step": 20,
        "name": "blocks.2",
        "difference": "1 of 3 entries differ, by up to 0.5 (0.062 of the largest entry)",
        "largest": 0.5,
        "relative": 0.0625,
        "tensors_differing": 2,
        "tensors": 3,
    }


@pytest.mark.parametrize(("window", "step"), [(1, 15), (3, 30)])
def test_losses_narrow_the_step_down_if_they_were_logged_alike(tmp_path, window, step):
    config = {"log": {"window": window}}
    a = make_run(tmp_path / "a", at(10), at(30), records=losses(6, 5, 4, 3, 2, 1))
    b = make_run(tmp_path / "b", at(10, config=config), at(30, 5.0, config), records=losses(6, 5, 4.1, 3.1, 2, 1))
    assert compare(a, b)["step"] == step


def test_a_run_from_a_checkpoint_is_not_judged_by_a_window_that_it_has_yet_to_fill(tmp_path):
    config, origin = {"log": {"window": 10}}, {"from": {"step": 10, "weights_sha256": "1f"}}
    a = make_run(tmp_path / "a", at(30, config=config), records=losses(6, 5, 4, 3, 2, 1))
    b = make_run(tmp_path / "b", at(30, 5.0, config, origin), records=losses(6, 5, 3.5, 3, 2.1, 1)[2:])
    assert compare(a, b)["step"] == 25


@pytest.mark.parametrize(
    ("changes", "causes"),
    [
        ({"config": {"optimizer": {"lr": 0.2}, "data": {"path": ["there"]}}}, ["optimizer.lr: 0.1 against 0.2"]),
        ({"config": {"seed": 1, "data": {"class_map": "moved.json"}}}, ["seed: null against 1"]),
        ({"state": {"data": {"train": "def"}}}, ["data: the content of the training data differs"]),
        (
            {"state": {"data": {"train": "abc", "val": "def"}, "from": {"step": 5, "weights_sha256": "1f" * 32}}},
            ["start: step 0 against --from step 5 (weights 1f1f1f1f)"],
        ),
        (
            {"config": {"compute": {"threads": 4, "exact": True}, "layout": {"replicas": 2}}},
            ["compute.threads: 2 against 4"],
        ),
        (
            {"config": {"compute": {"threads": 2, "exact": False}, "layout": {"replicas": 2}}},
            ["compute.exact: true against false", "layout.replicas: 1 against 2, with compute.exact off"],
        ),
        (
            {"state": {"machine": {"torch": "2.14.0", "processor": "EPYC", "device": "cpu", "kernels": "avx512"}}},
            ["PyTorch build: 2.13.0 against 2.14.0", "processor: Xeon against EPYC"],
        ),
        ({"state": {"machine": STATE["machine"] | {"device": "NVIDIA H100"}}}, ["device: cpu against NVIDIA H100"]),
    ],
)
def test_the_likely_causes_are_named(pair, changes, causes):
    assert pair(at(10), at(10, 5.0, **changes))["causes"] == causes


def test_with_nothing_on_record_the_code_is_suspected(pair):
    assert "the code" in pair(at(10), at(10, 5.0))["causes"][0]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({"w": torch.zeros(3)}, "float32 [2] against float32 [3]"),
        ({"w": torch.zeros(2).half()}, "float32 [2] against float16 [2]"),
        ({}, "float32 [2] against absent"),
        ({"w": torch.tensor([0, math.inf])}, "1 of 2 entries differ, and not all are finite"),
        ({"w": -torch.zeros(2)}, "2 of 2 entries differ, by up to 0 (0 of the largest entry)"),
    ],
)
def test_any_difference_of_bits_or_form_counts(pair, other, difference):
    found = pair(at(10, model={"w": torch.zeros(2)}), at(10, model=other))
    assert found["tensor"]["difference"] == difference
    json.dumps(found, allow_nan=False)


def test_equal_weights_with_other_optimiser_state_differ(pair):
    other = at(10, optimizer={"weight": {"momentum": torch.zeros(2, 3)}})
    assert pair(at(10), other)["tensor"]["name"] == "weight (momentum)"


def test_runs_need_a_step_in_common_and_two_named_checkpoints_do_not(tmp_path):
    a, b = make_run(tmp_path / "a", at(10)), make_run(tmp_path / "b", at(20, 5.0))
    with pytest.raises(InputError, match=r"no checkpoint of the same step \(10 against 20\)"):
        compare(a, b)
    assert compare(saved(a, 10), saved(b, 20))["causes"] == ["step: 10 against 20"]
    with pytest.raises(InputError, match="does not exist"):
        compare(a, tmp_path / "gone")


def test_finished_runs_without_checkpoints_are_compared_by_their_checksums(tmp_path):
    results = {"a": "1f", "b": "1f", "c": "2e"}
    a, b, c = (make_run(tmp_path / name, result={"step": 9, "weights_sha256": sha}) for name, sha in results.items())
    assert (compare(a, b)["same_at"], compare(a, c)["step"]) == (9, 9)


def test_a_damaged_checkpoint_is_left_out(tmp_path, caplog):
    a, b = (make_run(tmp_path / name, at(10), at(20)) for name in "ab")
    (saved(b, 20) / "state.json").write_text("{")
    assert compare(a, b)["same_at"] == 10
    assert "step-00000020 is damaged" in caplog.text
