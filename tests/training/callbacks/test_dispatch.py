"""A user's callbacks, in one process. tests/training/test_hooks_on_layouts.py has several."""

import json
import signal
import sys

import pytest
import torch
from training_cases import IN_ORDER, TAGGING, line, lines_of, train, untimed, weights_of

import regrow
from regrow.runs.checkpoint import read_checkpoint

HOOKS = ("on_start", "on_regrowth", "on_step", "on_eval", "on_last_step", "on_end")


class Listening(regrow.Callback):
    def __init__(self):
        self.heard = []
        for hook in HOOKS:
            setattr(self, hook, lambda event, hook=hook: self.heard.append((hook, event)))

    def of(self, hook):
        return {event.step: event.metrics for name, event in self.heard if name == hook}


class StopAt(regrow.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, event):
        if event.step == self.step:
            event.stop()


def test_hooks_come_in_order_with_what_the_metrics_hold(tmp_path):
    listening = Listening()
    result = train(TAGGING, tmp_path, {"log.window": 1}, callbacks=[listening])
    order = [(event.step, hook) for hook, event in listening.heard]
    assert order[:2] == [(0, "on_start"), (1, "on_step")]
    assert [hook for step, hook in order if step == 4] == ["on_regrowth", "on_step", "on_eval"]
    assert [hook for step, hook in order if step == 9] == ["on_step", "on_eval", "on_last_step", "on_end"]

    steps = {step: (each["loss"], each["accuracy"], each["lr"]) for step, each in listening.of("on_step").items()}
    assert steps == {
        each["step"]: (each["train"]["loss"], each["train"]["accuracy"], each["lr"]) for each in lines_of(tmp_path)
    }
    for hook, key in (("on_eval", "val"), ("on_regrowth", "regrowth")):
        assert listening.of(hook) == {each["step"]: each[key] for each in lines_of(tmp_path, key)}
    assert (listening.of("on_end")[9]["val_loss"], listening.heard[-1][1].result) == (result["val"]["loss"], result)


def test_a_callback_that_draws_and_runs_the_model_changes_no_bit(tmp_path):
    class Meddling(regrow.Callback):
        def on_step(self, event):
            event.model(event.model.embed.weight.new_empty(3, 4).random_(9).long())

    assert (
        train(TAGGING, tmp_path / "a", callbacks=[Meddling])["weights_sha256"]
        == train(TAGGING, tmp_path / "b")["weights_sha256"]
    )


def test_a_stopped_run_is_scored_saved_and_finished(tmp_path):
    paused = train(TAGGING, tmp_path / "paused", stop_at=5)
    run = tmp_path / "stopped"
    result = train(TAGGING, run, {"log.every": 2}, callbacks=[StopAt(5)])
    assert (result["step"], result["finished"], result["stopped_by"]) == (5, True, "StopAt")
    assert (result["weights_sha256"], read_checkpoint(run).step) == (paused["weights_sha256"], 5)
    assert [each["step"] for key in ("train", "val") for each in lines_of(run, key)] == [2, 4, 5, 4, 5]
    assert train(TAGGING, run, {"log.every": 2}) == result

    lines = untimed(run)
    (run / "result.json").unlink()  # as if it was killed just after its last checkpoint
    assert (train(TAGGING, run, {"log.every": 2})["val"], untimed(run)) == (result["val"], lines)


@pytest.mark.parametrize(
    ("hook", "step"), [("on_step", 4), ("on_eval", 4), ("on_regrowth", 4), ("on_last_step", 9), ("on_end", 9)]
)
def test_an_error_names_the_callback_and_loses_no_step(tmp_path, hook, step):
    broken = type("Broken", (regrow.Callback,), {hook: lambda _, event: event.step < step or 1 / 0})
    with pytest.raises(regrow.RunError, match=rf"Broken failed in {hook} at step {step} \(ZeroDivisionError") as raised:
        train(TAGGING, tmp_path / "run", callbacks=[broken])
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert read_checkpoint(tmp_path / "run").step == step
    resumed, whole = train(TAGGING, tmp_path / "run"), train(TAGGING, tmp_path / "whole")
    assert (resumed["weights_sha256"], untimed(resumed["out"])) == (whole["weights_sha256"], untimed(whole["out"]))


def test_a_recipe_names_a_callback_whose_state_survives_a_resume(tmp_path):
    (tmp_path / "counting.py").write_text("""
import regrow

class Third(regrow.Callback):
    calls = 0

    def on_step(self, event):
        self.calls += 1
        if self.calls == 3:
            event.stop("enough")

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
""")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        json.dumps({"base": "digits-rigl", "callbacks": ["counting.py:Third"], "out": str(tmp_path / "run")})
    )
    regrow.train(recipe, stop_at=2)
    result = regrow.train(recipe)
    assert (result["step"], result["stopped_by"]) == (3, "enough")
    (tmp_path / "counting.py").unlink()
    assert regrow.evaluate(result["out"])["results"][-1]["val"] == result["val"]  # it needs neither the file nor trust


def test_callbacks_may_stand_in_a_mapping(tmp_path):
    assert (
        train(line(), tmp_path, {"train.steps": 9, "callbacks": [StopAt(7), StopAt(2)], "optimizer.lr": 0})[
            "stopped_by"
        ]
        == "StopAt 2"
    )


def test_what_is_no_callback_or_has_a_state_that_is_not_json_is_refused_before_a_step(tmp_path):
    class Hoarding(regrow.Callback):
        def state_dict(self):
            return {"model": object()}

    with pytest.raises(regrow.InputError, match=r"the callback print is no regrow\.Callback"):
        train(line(), tmp_path, callbacks=[print])
    with pytest.raises(regrow.RunError, match="Hoarding failed in state_dict at step 0"):
        train(line(), tmp_path, callbacks=[Hoarding])


def test_a_callback_may_change_the_weights(tmp_path):
    class Clamp(regrow.Callback):
        def on_step(self, event):
            event.model[0].weight.data.clamp_(min=0.5)

    train(line(), tmp_path, IN_ORDER, callbacks=[Clamp])
    assert weights_of(tmp_path)["0.weight"] == 0.5


@pytest.mark.parametrize(
    "meddle",
    [
        lambda model: model.eval(),
        lambda model: model(torch.ones(3, 4, dtype=torch.int64)).sum().backward(),
        lambda _: torch.set_grad_enabled(False),
    ],
    ids=["eval mode", "gradients", "no_grad"],
)
def test_what_a_hook_leaves_behind_does_not_reach_the_next_step(tmp_path, meddle):
    meddling = type("Meddling", (regrow.Callback,), {"on_step": lambda _, event: meddle(event.model)})
    meddled, plain = (
        train(TAGGING, tmp_path / "a", callbacks=meddling, stop_at=2),
        train(TAGGING, tmp_path / "b", stop_at=2),
    )
    assert meddled["weights_sha256"] == plain["weights_sha256"]


class Doubling(regrow.Callback):
    def on_last_step(self, event):
        event.model[0].weight.data *= 2


@pytest.mark.parametrize("hook", ["on_step", "on_end"])
def test_the_last_steps_hook_changes_the_saved_weights_once_however_the_run_is_broken(tmp_path, hook):
    settings, broken = (
        {"train.steps": 1, "optimizer.lr": 0},
        type("Broken", (regrow.Callback,), {hook: lambda *_: 1 / 0}),
    )
    with pytest.raises(regrow.RunError, match="Broken failed"):
        train(line(), tmp_path / "run", settings, callbacks=[Doubling, broken])
    resumed, whole = (train(line(), tmp_path / name, settings, callbacks=Doubling) for name in ("run", "whole"))
    assert (weights_of(tmp_path / "run")["0.weight"], resumed["weights_sha256"]) == (2, whole["weights_sha256"])


@pytest.mark.parametrize(("hook", "step"), [("on_step", 1), ("on_last_step", 2)])
def test_a_callback_that_exits_loses_no_step_even_without_checkpoints(tmp_path, hook, step):
    exiting = type("Exiting", (regrow.Callback,), {hook: lambda *_: sys.exit()})
    with pytest.raises(regrow.RunError, match=f"Exiting failed in {hook}"):
        train(line(), tmp_path, {"train.steps": 2, "checkpoint.enabled": False}, callbacks=exiting)
    assert read_checkpoint(tmp_path).step == step


def test_a_run_without_checkpoints_keeps_its_result_when_the_last_hook_fails(tmp_path):
    broken = type("Broken", (regrow.Callback,), {"on_end": lambda *_: 1 / 0})
    with pytest.raises(regrow.RunError, match="Broken failed in on_end"):
        train(line(), tmp_path, {"train.steps": 2, "checkpoint.enabled": False}, callbacks=broken)
    assert json.loads((tmp_path / "result.json").read_text())["step"] == 2


@pytest.mark.parametrize(
    ("hook", "step", "why"), [("on_start", 0, "Stopping"), ("on_eval", 4, "Stopping"), ("on_last_step", 9, None)]
)
def test_any_hook_can_stop_a_run(tmp_path, hook, step, why):
    stopping = type("Stopping", (regrow.Callback,), {hook: lambda _, event: event.stop()})
    result = train(TAGGING, tmp_path, {"train.ema": 0.5, "checkpoint.keep": "best"}, callbacks=stopping)
    assert (result["step"], result["finished"], result.get("stopped_by")) == (step, True, why)
    assert lines_of(tmp_path, "val")[-1]["step"] == step


def test_a_signal_in_the_last_step_lets_the_run_finish_and_is_not_swallowed(tmp_path):
    signalling = type("Signalling", (regrow.Callback,), {"on_step": lambda *_: signal.raise_signal(signal.SIGTERM)})
    with pytest.raises(regrow.Interrupted, match="SIGTERM and saved at step 1; the same command gives its result"):
        train(line(), tmp_path, {"train.steps": 1}, callbacks=signalling)
    assert json.loads((tmp_path / "result.json").read_text())["step"] == 1
