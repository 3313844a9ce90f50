"""Callbacks, the average, blocks' terms and a resize give the same bits on every layout, and across a resume."""

from dataclasses import replace
from functools import partial

import pytest
from training_cases import TAGGING, halving_layers, on_processes, tagging, train, untimed

import regrow
from regrow.runs.checkpoint import read_checkpoint

LAYOUTS = {
    "replicas": {"layout.replicas": 2},
    "shards": {"layout.replicas": 2, "layout.shard_optimizer": True},
    "stages": {"layout.split": ["second"], "layout.recompute": True},
}


def penalised(config):
    return replace(tagging(config), block_losses={"[fs]*": lambda _, output: {"activity": output[0].square().mean()}})


class OnOneRank(regrow.Callback):
    def __init__(self, rank, fail):
        self.rank, self.fail = rank, fail

    def on_step(self, event):
        if event.rank == self.rank and event.step == 5 and self.fail:
            raise ValueError("on purpose")
        if event.rank == self.rank and event.step == 7:
            event.stop()


def run(out, layout=None, rank=0, fail=False):
    with halving_layers(at=3):
        return train(
            TAGGING | {"task": penalised}, out, {"train.ema": 0.7, **(layout or {})}, callbacks=[OnOneRank(rank, fail)]
        )


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("hooks")
    calls = {name: partial(run, root / name, layout, rank=1) for name, layout in LAYOUTS.items()}
    calls["failed"] = partial(run, root / "failed", LAYOUTS["stages"], rank=1, fail=True)
    return root, on_processes(2, calls) | {"alone": run(root / "alone")}


def assert_same(result, alone):
    keys = ("step", "stopped_by", "weights_sha256", "ema_sha256", "val", "nonzeros")
    assert [result[key] for key in keys] == [alone[key] for key in keys]
    assert untimed(result["out"]) == untimed(alone["out"])
    assert regrow.compare(result["out"], alone["out"])["same"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_stops_at_the_same_step_with_the_same_bits(outcomes, layout):
    assert outcomes[1]["alone"]["step"] == 7
    assert_same(outcomes[1][layout], outcomes[1]["alone"])


def test_an_error_in_one_process_ends_all_and_another_layout_goes_on_to_the_same_bits(outcomes):
    root, results = outcomes
    assert "OnOneRank failed in on_step at step 5 (ValueError: on purpose" in str(results["failed"])
    assert read_checkpoint(root / "failed").step == 5
    assert_same(run(root / "failed"), results["alone"])
