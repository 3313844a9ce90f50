"""Callbacks, the average, blocks' terms, a resize and a user's optimisers give the same bits on every layout."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from training_cases import TAGGING, on_processes, tagging, train, untimed

import regrow
from regrow.runs.checkpoint import read_checkpoint

LAYOUTS = {
    "replicas": {"layout.replicas": 2},
    "shards": {"layout.replicas": 2, "layout.shard_optimizer": True},
    "stages": {"layout.split": ["second"], "layout.recompute": True},
}


def penalised(config):
    return replace(tagging(config), block_losses={"[fs]*": lambda _, output: {"activity": output[0].square().mean()}})


class Noisy(torch.optim.AdamW):
    """It draws random numbers, and keeps a Python number."""

    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            count = self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1
            parameter.add_(torch.randn_like(parameter), alpha=1e-3 / count)


def two_optimisers(named_parameters, config):
    """Only the first stage's embedding is a dense matrix, and it is tied to the last stage's head."""
    matrices = [p for _, p in named_parameters if p.ndim == 2]
    others = [p for _, p in named_parameters if p.ndim != 2]
    return [torch.optim.Muon(matrices, lr=0.03), Noisy(others, lr=0.02, weight_decay=config.optimizer.weight_decay)]


class Normalised(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 0.1)
        super().step()


OPTIMISERS = {"built in": {}, "two": {"optimizer.name": two_optimisers}}
COUPLED = {"optimizer.name": lambda named, config: Normalised(named, lr=0.1, weight_decay=0.1)}


class OnOneRank(regrow.Callback):
    def __init__(self, rank, fail):
        self.rank, self.fail = rank, fail

    def on_step(self, event):
        if event.rank == self.rank and event.step == 5 and self.fail:
            raise ValueError("on purpose")
        if event.rank == self.rank and event.step == 7:
            event.stop()


def run(out, layout=None, rank=0, fail=False):
    settings = {"train.ema": 0.7, "sparsity.start_density": 0.8, "sparsity.distribution": "global"}
    settings |= {"sparsity.prune_until": 0.75, **(layout or {})}  # cuts after steps 2, 4, 6 and 7
    return train(TAGGING | {"task": penalised}, out, settings, callbacks=[OnOneRank(rank, fail)])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("hooks")
    calls, alone = {}, {}
    for kind, optimiser in (OPTIMISERS | {"coupled": COUPLED}).items():
        for name, layout in LAYOUTS.items():
            calls[kind, name] = partial(run, root / kind / name, layout | optimiser, rank=1)
        alone[kind, "alone"] = run(root / kind / "alone", optimiser)
    for kind, optimiser in OPTIMISERS.items():
        calls[kind, "failed"] = partial(run, root / kind / "failed", LAYOUTS["stages"] | optimiser, rank=1, fail=True)
    return root, on_processes(2, calls) | alone


def assert_same(result, alone):
    keys = ("step", "stopped_by", "weights_sha256", "ema_sha256", "val", "nonzeros", "flops")
    assert [result[key] for key in keys] == [alone[key] for key in keys]
    assert untimed(result["out"]) == untimed(alone["out"])
    assert regrow.compare(result["out"], alone["out"])["same"]


@pytest.mark.parametrize("kind", OPTIMISERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_stops_at_the_same_step_with_the_same_bits(outcomes, kind, layout):
    assert outcomes[1][kind, "alone"]["step"] == 7
    assert_same(outcomes[1][kind, layout], outcomes[1][kind, "alone"])


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_an_error_in_one_process_ends_all_and_another_layout_goes_on_to_the_same_bits(outcomes, kind):
    root, results = outcomes
    assert "OnOneRank failed in on_step at step 5 (ValueError: on purpose" in str(results[kind, "failed"])
    assert read_checkpoint(root / kind / "failed").step == 5
    assert_same(run(root / kind / "failed", OPTIMISERS[kind]), results[kind, "alone"])


def test_an_optimiser_that_couples_parameters_runs_only_where_a_process_has_them_all(outcomes):
    results = outcomes[1]
    assert_same(results["coupled", "replicas"], results["coupled", "alone"])
    for layout in ("shards", "stages"):
        assert "makes one parameter's update depend on others" in str(results["coupled", layout])
