import math

import pytest

import regrow
from regrow.config.lengths import Timeline
from regrow.config.recording import EvalSection
from regrow.training.goal import Goal


def evaluations(metric, values):
    return [{"step": 10 * n, "epoch": 20 * n, "val": {metric: value}} for n, value in enumerate(values, 1)]


def test_a_near_miss_scores_as_worked():
    summary = Goal("accuracy", 0.759, True).summary(evaluations("accuracy", [0.5, 0.739, 0.7]))
    assert (summary["best"]["epoch"], summary["first_at_target"]) == (40, None)
    assert summary["score"] == pytest.approx(0.0151632665)


def test_the_first_to_reach_the_target_goes_by_step_and_need_not_be_the_best():
    summary = Goal("accuracy", 0.759, True).summary(evaluations("accuracy", [0.5, 0.759, 0.8, 0.8, math.nan])[::-1])
    assert (summary["first_at_target"]["step"], summary["best"]["step"], summary["score"]) == (20, 30, 1 / 40)


def test_a_lower_loss_is_better():
    summary = Goal.of(EvalSection(metric="mlm_loss", target=2), None, {"mlm_loss": 3}).summary(
        evaluations("mlm_loss", [3, 1.9, 1, 4])
    )
    assert (summary["first_at_target"]["step"], summary["best"]["step"]) == (20, 30)


def test_the_metric_is_the_given_one_or_the_tasks_or_accuracy_or_the_loss():
    val = {"loss": 1, "accuracy": 1, "f1": 1, "top5": 1}
    assert Goal.of(EvalSection(metric="top5"), "f1", val).metric == "top5"
    assert Goal.of(EvalSection(), "f1", val).metric == "f1"
    assert Goal.of(EvalSection(), None, val).metric == "accuracy"
    assert Goal.of(EvalSection(), None, {"loss": 1}).metric == "loss"
    with pytest.raises(regrow.InputError, match="did you mean 'accuracy'"):
        Goal.of(EvalSection(metric="acuracy"), None, val)


@pytest.mark.parametrize(("better", "step"), [(None, 20), ("lower", 10), ("higher", 30)])
def test_the_loss_decides_unless_the_direction_of_ones_own_metric_is_stated(better, step):
    found = [{"step": 10 * n, "val": {"mse": n, "loss": abs(n - 2)}} for n in (1, 2, 3)]
    goal = Goal.of(EvalSection(metric="mse", better=better), None, found[0]["val"])
    assert goal.summary(found)["best"]["step"] == step


@pytest.mark.parametrize("metric", ["mse", "error_top5"])
def test_a_target_needs_a_direction(metric):
    with pytest.raises(regrow.InputError, match=r"give eval\.better"):
        Goal.of(EvalSection(metric=metric, target=0.1), None, {metric: 1, "loss": 1})


@pytest.mark.parametrize(
    ("every", "start", "steps"),
    [
        (4, None, [4, 8, 12]),
        ("0.5 epochs", None, [3, 5, 8, 10, 13, 15]),
        ("1 epochs", "2 epochs", [10, 15]),
        ("40%", 1, [1, 7, 13]),
        ("0.1 epochs", "2.7 epochs", [14, 15]),
        (None, "1 epochs", [5]),
        (None, None, []),
    ],
)
def test_intervals_keep_in_step_with_epochs_and_may_start_late(every, start, steps):
    timeline = Timeline(total_steps=15, steps_per_epoch=5)
    assert [step for step in range(1, 16) if timeline.is_due(step, every, start)] == steps
