"""Gradual pruning in a run. test_hooks_on_layouts.py has it on several processes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import IN_ORDER, QUIET, TAGGING, lines_of, train, untimed, weights_of

import regrow
from regrow.runs.checkpoint import read_checkpoint

X, Y = torch.linspace(-20, 20, 160).view(16, 10).sin(), torch.linspace(0, 9, 64).view(16, 4).cos()
FALL = {"density": 0.2, "start_density": 1, "every": 2, "method": "static"}
GRADUAL = IN_ORDER | {"sparsity": FALL, "optimizer.name": "adam", "train.steps": 10, "batch.size": 16}
DENSITIES = {2: 0.3728, 4: 0.2064, 5: 0.2}  # 0.2 + 0.8 (1 - t/5)^3


def two_layers(config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 4))
    return regrow.Task(model, TensorDataset(X, Y), TensorDataset(X, Y), F.mse_loss)


def cuts_of(run):
    return {line["step"]: line["cut"] for line in lines_of(run, "cut")}


@pytest.mark.parametrize("distribution", ["uniform", "global"])
def test_a_run_that_is_resumed_on_the_way_trains_as_a_masked_dense_model_does(tmp_path, distribution):
    plain = two_layers(None).model
    optimizer, weights, flops = torch.optim.Adam(plain.parameters(), 0.1), [plain[0].weight, plain[2].weight], 0
    masks = [torch.ones_like(weight) for weight in weights]
    for step in range(1, 11):
        flops += 16 * (4 * int(masks[0].sum()) + 6 * int(masks[1].sum()))  # the input needs no gradient
        optimizer.zero_grad()
        F.mse_loss(plain(X), Y).backward()
        optimizer.step()
        sizes = [weight.data.mul_(mask).abs() for weight, mask in zip(weights, masks, strict=True)]
        for index, size in enumerate(sizes if step in DENSITIES else ()):
            pool = (size if distribution == "uniform" else torch.cat([each.flatten() for each in sizes])).flatten()
            masks[index] = size >= pool.topk(math.ceil(DENSITIES[step] * len(pool))).values[-1]
            weights[index].data *= masks[index]

    for stop_at in (3, 4, None):
        result = train(two_layers, tmp_path, GRADUAL | {"sparsity.distribution": distribution}, stop_at=stop_at)
    torch.testing.assert_close(weights_of(tmp_path), plain.state_dict())
    assert (result["nonzeros"], result["flops"]) == (56 + 24, flops)
    assert sum(len(read_checkpoint(tmp_path).optimizer[f"{n}.values"]["exp_avg"]) for n in (0, 2)) == 56
    assert {step: cut["density"] for step, cut in cuts_of(tmp_path).items()} == pytest.approx(DENSITIES, abs=0.008)


@pytest.mark.parametrize(
    "more", [{"distribution": "erk", "method": "set"}, {"block": 4, "layers": {"first.up": 0.5}}, {"block": [4, 1]}]
)
def test_regrowth_goes_with_it_and_the_layers_end_as_one_cut_leaves_them(tmp_path, more):
    once = {"sparsity": TAGGING["sparsity"] | more, "train.ema": 0.5}
    gradual = once | {"sparsity.start_density": 0.9}
    whole = train(TAGGING, tmp_path / "whole", gradual)
    for stop_at in (3, None):
        resumed = train(TAGGING, tmp_path / "resumed", gradual, stop_at=stop_at)
    keys = ("weights_sha256", "ema_sha256", "flops")
    assert [resumed[key] for key in keys] == [whole[key] for key in keys]
    assert untimed(tmp_path / "resumed") == untimed(tmp_path / "whole")
    assert 2 in cuts_of(tmp_path / "whole")
    assert lines_of(tmp_path / "whole", "regrowth")[0]["step"] == 2
    train(TAGGING, tmp_path / "once", once, stop_at=0)
    assert read_checkpoint(tmp_path / "whole").sparse == read_checkpoint(tmp_path / "once").sparse


def test_a_layer_that_starts_sparser_waits_for_the_schedule(tmp_path):
    def make(config):
        task = two_layers(config)
        regrow.sparsify(task.model, layers={"0": 0.3})
        return task

    train(make, tmp_path, GRADUAL)
    assert [cut["layers"]["0"] for cut in cuts_of(tmp_path).values()] == [0.3, 0.21, 0.2]


def test_a_step_that_overflows_still_cuts(tmp_path):
    train(two_layers, tmp_path, GRADUAL | {"precision": {"mode": "fp16", "loss_scale": 2.0**40}}, stop_at=2)
    assert (lines_of(tmp_path)[-1]["skipped"], list(cuts_of(tmp_path))) == (2, [2])


@pytest.mark.parametrize(("rule", "last"), [({"eval.patience": 2}, 7), ({"eval.target": 100, "eval.stop": True}, 5)])
def test_no_step_before_the_final_density_is_the_best_or_ends_the_run(tmp_path, rule, last):
    def make(config):
        task = two_layers(config)
        return regrow.Task(task.model, task.train, TensorDataset(X, task.model(X).detach()), F.mse_loss)

    settings = GRADUAL | {"optimizer.lr": 1e-30, "eval.every": 1} | rule  # so the uncut model scores best
    train(make, tmp_path, settings, stop_at=4)
    assert read_checkpoint(tmp_path).state["best"] is None
    result = train(make, tmp_path, settings)
    assert (result["step"], result["sweep"]["best"]["step"], read_checkpoint(tmp_path).state["best"]) == (last, 5, 5)


def test_other_jobs_take_checkpoints_of_different_sizes(tmp_path):
    run, task = tmp_path / "run", {"task": f"{__file__}:two_layers"}
    settings = GRADUAL | {"checkpoint": {"every": 3, "keep": None}, "log.patterns": True}
    result = train(task, run, settings)
    early, last = run / "checkpoints/step-00000003", weights_of(run)["0.weight"]
    mean = torch.stack([weights_of(each)["0.weight"] for each in (run / "checkpoints").glob("step-*")]).mean(0)
    torch.testing.assert_close(weights_of(regrow.average(run))["0.weight"], mean * (last != 0))
    assert regrow.report(run, to=tmp_path / "report.html").exists()
    scored = regrow.evaluate(run, QUIET | task | {"eval.metric": "loss", "eval.target": 100}, trust_code=True)
    assert (scored["results"][0]["step"], scored["first_at_target"]["step"]) == (3, 6)
    assert regrow.plan(task, QUIET | settings)

    assert train(task, tmp_path / "on", settings, from_checkpoint=early)["weights_sha256"] == result["weights_sha256"]
    with pytest.raises(regrow.InputError, match="last cut is at step 2"):
        train(task, tmp_path / "late", settings | {"sparsity.prune_until": 0.2}, from_checkpoint=early)


@pytest.mark.parametrize("init", ["fresh", "wanda", "sparsegpt"])
@pytest.mark.parametrize("start", [1, 0.5])
def test_any_first_cut_begins_the_fall_under_one_threshold(tmp_path, init, start):
    settings = GRADUAL | {"sparsity": FALL | {"init": init, "start_density": start, "distribution": "global"}}
    assert train(two_layers, tmp_path, settings, stop_at=0)["nonzeros"] == 280 * start + 24
    assert train(two_layers, tmp_path, settings)["nonzeros"] == 56 + 24


@pytest.mark.slow
def test_a_compiled_run_resumes_to_the_same_bits(tmp_path):
    settings = GRADUAL | {"compute.compile": True, "eval.every": 3}
    whole = train(two_layers, tmp_path / "whole", settings)
    for stop_at in (3, None):
        resumed = train(two_layers, tmp_path / "resumed", settings, stop_at=stop_at)
    assert (resumed["weights_sha256"], resumed["nonzeros"]) == (whole["weights_sha256"], 56 + 24)
