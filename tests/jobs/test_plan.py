import json
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import yaml
from click.testing import CliRunner
from torch import nn
from torch.utils.data import TensorDataset

import regrow
from regrow.base.group import Group
from regrow.cli.main import main
from regrow.cli.plan_view import render
from regrow.distributed import gradient_sums as exchange


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(widths=(10, 20, 40, 5), *, samples=100, tied=False, dtype=torch.float32, **sections):
    """A chain of linear layers without biases: by default of 200, 800 and 200 weights, and 4 micro-batches of 8."""

    def make(config):
        model = nn.Sequential(*(nn.Linear(a, b, bias=False, dtype=dtype) for a, b in pairwise(widths)))
        if tied:
            model[-1].weight = model[0].weight
        data = TensorDataset(torch.randn(samples, widths[0], dtype=dtype), torch.zeros(samples, dtype=torch.long))
        # This loss keeps nothing for backward, so the activations are the layers' inputs alone.
        return regrow.Task(model, data, loss=lambda output, _: output.mean())

    defaults = {"batch": {"size": 32, "micro": 8}, "optimizer": {"name": "adamw"}, "compute": {"threads": 1}}
    return {"task": make, **defaults, **sections}


def memory(part, config, overrides=None):
    return [process[part] for process in regrow.plan(config, overrides)["split"]["memory"]]


def blocks_by_stage(split):
    return [stage["blocks"] for stage in split["stages"]]


def test_batches_are_shared_without_rounding():
    plan = regrow.plan(recipe(batch={"size": 45, "micro": 8}, train={"epochs": 2.5}, layout={"replicas": 4}))
    assert plan["batch"] == {
        "samples": 100,
        "dropped": 0,
        "steps": 8,
        "steps_per_epoch": 3,
        "step": {"micro_batches": [8, 8, 8, 8, 8, 5], "replicas": [[8, 8], [8, 8], [8], [5]]},
        "short_step": {"micro_batches": [8, 2], "replicas": [[8], [2], [], []]},
    }


@pytest.mark.parametrize(("overrides", "dropped"), [({"batch.drop_last": True}, 4), ({"train.steps": 3}, 0)])
def test_a_short_step_that_never_comes_is_not_shown(overrides, dropped):
    batch = regrow.plan(recipe(), overrides)["batch"]
    assert (batch["steps"], batch["dropped"], batch["short_step"]) == (3, dropped, None)


def test_work_is_three_products_a_layer_and_two_for_the_first():
    plan = regrow.plan(recipe(layout={"split": [1, 2]}))
    assert [block["flops"] for block in plan["blocks"]] == [4 * 8 * 200, 6 * 8 * 800, 6 * 8 * 200]
    assert [(stage["parameters"], stage["flops"]) for stage in plan["split"]["stages"]] == [(200, 6400), (1000, 48000)]


def test_a_sparse_layer_costs_its_non_zeros():
    plan = regrow.plan(recipe(sparsity={"layers": {"1": 0.1}}))
    assert (plan["blocks"][1]["parameters"], plan["blocks"][1]["flops"]) == (80, 6 * 8 * 80)
    (held,) = plan["split"]["memory"]
    assert (held["weights"], held["optimizer"]) == (480 * 4 + 80 * 4, 480 * 8)  # a position takes 4 bytes


def test_a_sparse_layer_has_an_index_and_needs_more_to_regrow():
    def held(method, **batch):
        sparsity = {"layers": {"1": 0.1}, "method": method, "ratio": 0.25}
        return regrow.plan(recipe(sparsity=sparsity, batch=batch))["split"]["memory"][0]

    moves = 80 * 4 + 20 * 2 * 4  # a copy of the gradient, and the 20 blocks that go and that come
    assert [held("static", size=8)[part] for part in ("indexes", "regrowth")] == [80 * 20, 0]
    assert held("set", size=8)["regrowth"] == moves
    assert held("rigl", size=8, micro=4)["regrowth"] == moves + 8 * (20 + 40) * 4  # each row's input and gradient
    assert held("rigl", size=32)["regrowth"] == moves + 20 * 40 * 4  # the dense gradient, which is smaller by then


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        # Four micro-batches of 8 rows cross each cut, forward and backward.
        ({"split": [1, 1, 1]}, [(32 * 20 * 4, 0), (32 * (40 + 20) * 4, 0), (32 * 40 * 4, 0)]),
        ({"placement": [0, 0, 1]}, [(32 * 40 * 4, 0), (32 * 40 * 4, 0)]),
        # Each of four replicas sends three quarters of its sum, and then its own quarter to three others.
        ({"replicas": 4}, [(0, 2 * 900 * 4)]),
        # The owner of 800 weights sends its gradient of the other 400, and then its own weights.
        ({"replicas": 2, "shard_optimizer": True}, [(0, (400 + 800) * 4)]),
    ],
)
def test_traffic_of_a_step(layout, expected):
    traffic = regrow.plan(recipe(layout=layout))["split"]["traffic"]
    assert [(sent["stages"], sent["replicas"]) for sent in traffic] == expected


def test_stages_send_each_other_the_gradient_of_a_tied_weight():
    plan = regrow.plan(recipe((10, 10, 10, 10), tied=True, layout={"split": [2, 1]}))
    assert [sent["stages"] for sent in plan["split"]["traffic"]] == [(32 * 10 + 100) * 4] * 2
    assert "sent in a step" in render(plan)


def test_memory_of_one_process():
    # Four micro-batches leave two partial sums after the third. Each layer keeps its 8 rows of input.
    held = {"weights": 1200 * 4, "gradients": 2 * 1200 * 4, "optimizer": 1200 * 8, "activations": 8 * 70 * 4}
    assert regrow.plan(recipe())["split"]["memory"] == [held | {"indexes": 0, "regrowth": 0, "total": 26240}]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (recipe(precision={"mode": "bf16", "first_moment": "bf16"}), (1200 * 2, 2 * 1200 * 4, 1200 * 6)),
        (recipe(dtype=torch.float64), (1200 * 8, 2 * 1200 * 8, 1200 * 16)),
        (recipe(optimizer={"name": "adamw", "freeze": ["1.weight"]}), (1200 * 4, 2 * 400 * 4, 400 * 8)),
        (recipe(optimizer={"name": "sgd"}, compute={"exact": False}), (1200 * 4, 1200 * 4, 0)),
        (recipe((10, 10, 10, 10), tied=True), (200 * 4, 2 * 300 * 4, 200 * 8)),
    ],
    ids=["bf16", "float64", "frozen", "inexact", "tied"],
)
def test_weights_gradients_and_state_follow_the_recipe(config, expected):
    (held,) = regrow.plan(config)["split"]["memory"]
    assert (held["weights"], held["gradients"], held["optimizer"]) == expected


def test_sharding_leaves_the_fullest_replica_its_whole_parameters():
    config = recipe(layout={"replicas": 2})
    assert memory("optimizer", config) == [1200 * 8]
    assert memory("optimizer", config, {"layout.shard_optimizer": True}) == [800 * 8]
    # A partial sum in the buffer that it is sent from, and the other replica's sum for this one's slice.
    assert memory("gradients", config) == [(1200 + 600) * 4]
    assert memory("gradients", config, {"layout.shard_optimizer": True}) == [(1200 + 800) * 4]


@pytest.mark.parametrize("micro_count", [1, 2, 3, 6, 7, 8])
def test_gradient_memory_is_what_the_engine_holds_while_it_sums(micro_count):
    sums, alive, most = exchange.GradientSums({"w": torch.zeros(1200)}, Group(), exact=True), [], 0
    sums.begin(range(micro_count), micro_count)
    for micro in range(micro_count):
        gradient = torch.zeros(1200)
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(gradient.untyped_storage()))
        sums.add("w", micro, gradient)
        del gradient
        most = max(most, sum(not storage.expired() for storage in alive))
    assert memory("gradients", recipe(), {"batch.size": 8 * micro_count}) == [most * 1200 * 4]


def test_a_stage_keeps_the_activations_of_its_micro_batches_in_flight():
    config, first, second = recipe(layout={"split": [2, 1]}), 8 * 30 * 4, 8 * 40 * 4
    assert memory("activations", config) == [2 * first, second]
    assert memory("activations", config, {"layout.schedule": "afab"}) == [4 * first, 4 * second]
    assert memory("activations", config, {"layout.schedule": "afab", "layout.replicas": 2}) == [2 * first, 2 * second]


def test_recomputation_trades_activations_for_a_second_forward():
    def make(config):
        wide = [nn.Sequential(nn.Linear(10, 100, bias=False), nn.Linear(100, 10, bias=False)) for _ in range(3)]
        return regrow.Task(nn.Sequential(*wide), recipe()["task"](config).train, loss=lambda output, _: output.mean())

    kept, recomputed = (regrow.plan(recipe(task=make, layout={"recompute": value})) for value in (False, True))
    assert kept["split"]["memory"][0]["activations"] == 3 * 8 * 110 * 4
    assert recomputed["split"]["memory"][0]["activations"] == (3 * 8 * 10 + 8 * 110) * 4
    assert (kept["blocks"][1]["flops"], recomputed["blocks"][1]["flops"]) == (6 * 8 * 2000, 8 * 8 * 2000)


def test_stages_that_share_a_process_share_its_tied_weight():
    config = recipe((10, 10, 10, 10), tied=True, layout={"placement": [0, 1, 0]})
    assert memory("weights", config) == [400, 400]
    assert memory("weights", config, {"layout.placement": [0, 1, 2]}) == [400, 400, 400]


def test_a_better_split_stands_beside_the_given_one():
    # The first layer has 2/3 of its products and 3/2 of the others' weights, so all four have the same work.
    config = recipe((15, 10, 10, 10, 10), layout={"split": [3, 1]})
    plan = regrow.plan(config)
    assert blocks_by_stage(plan["split"]) == [["0", "1", "2"], ["3"]]
    assert blocks_by_stage(plan["recommended"]) == [["0", "1"], ["2", "3"]]
    assert plan["recommended"]["idle_share"] == pytest.approx(1 / 5)  # (stages - 1) / (micro-batches + stages - 1)
    assert plan["split"]["idle_share"] > 1 / 3
    assert "Recommended: --layout.split '[2,2]'" in render(plan)
    assert regrow.plan(config, {"layout.split": [2, 2]})["recommended"] is None


def test_a_budget_that_no_split_fits_refuses_only_a_run_that_needs_one_chosen():
    with pytest.raises(regrow.InputError, match=r"layout\.memory is 1\.0 KiB"):
        regrow.plan(recipe(layout={"stages": 2, "memory": "1 KiB"}))
    plan = regrow.plan(recipe(layout={"split": [1, 2], "memory": "1 KiB"}))
    assert any("layout.memory is 1.0 KiB" in caution for caution in plan["cautions"])


def test_memory_over_the_budget_is_pointed_out():
    assert regrow.plan(recipe(layout={"memory": 26240}))["cautions"] == []
    with pytest.raises(regrow.InputError, match=r"the smallest split found needs 25\.6 KiB"):  # as a run would be
        regrow.plan(recipe(layout={"memory": 26239}))
    *_, caution = regrow.plan(recipe(layout={"memory": 26239, "split": [3]}))["cautions"]
    assert caution.startswith("a process will hold 25.6 KiB, which is more than layout.memory")


def test_a_layout_of_thousands_is_planned_here_and_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    config = recipe((6, *[4] * 16), samples=4096, batch={"size": 4096, "micro": 1}, seed="random")
    generator, threads = torch.get_rng_state(), torch.get_num_threads()
    plan = regrow.plan(config, {"layout.replicas": 256, "layout.stages": 16, "compute.threads": threads + 1})
    assert plan["batch"]["step"]["replicas"] == [[1] * 16] * 256
    assert plan["split"]["idle_share"] == pytest.approx(15 / 31)
    assert "replicas 0 to 255, each: 16 samples" in render(plan)
    assert plan["config"]["seed"] == "random"
    assert not list(tmp_path.iterdir())
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.get_num_threads() == threads


def test_the_plan_is_what_the_run_then_does(tmp_path, capfd):
    config = recipe((10, 20, 40, 5, 30), batch={"size": 32, "micro": 32}, layout={"placement": [0, 0]})
    config |= {"sparsity": {"layers": {"1": 0.25}}, "train": {"epochs": 2}}
    plan = regrow.plan(config)
    regrow.train(config, stop_at=3)
    said = capfd.readouterr().err
    for index, blocks in enumerate(blocks_by_stage(plan["split"])):
        assert f"stage {index}: {', '.join(blocks)}\n" in said
    assert plan["cautions"]
    assert all(f"warning: {caution}" in said for caution in plan["cautions"])
    assert yaml.safe_load((tmp_path / plan["out"] / "config.yaml").read_text()) == plan["config"]

    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert (plan["start_step"], regrow.plan(config)["start_step"]) == (0, 3)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == files

    result = regrow.train(config)
    assert (result["out"], result["step"]) == (plan["out"], plan["batch"]["steps"])
    assert result["nonzeros"] == sum(stage["parameters"] for stage in plan["split"]["stages"])
    assert result["flops"] == sum(stage["flops"] for stage in plan["split"]["stages"]) * 200 // 32
    assert render(regrow.plan(config)).count("which has finished") == 1
    with pytest.raises(regrow.InputError, match="a run of another recipe"):
        regrow.plan(config, {"out": plan["out"], "seed": 1})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layout.stages": 4}, "only 3 blocks"),
        ({"layout.recompute": ["Attention"]}, "no block and no layer type"),
        ({"checkpoint.keep": "best", "eval.enabled": False}, "checkpoint.keep: best needs"),
        ({"out": Path(__file__).parent}, "holds other files"),
        ({"optimizer.freeze": ["*"]}, "no parameter to train|every parameter"),
    ],
)
def test_what_a_run_would_refuse_is_refused(overrides, message):
    with pytest.raises(regrow.InputError, match=message):
        regrow.plan(recipe(), overrides)


def test_a_run_that_stopped_at_its_target_has_finished():
    settings = {"eval": {"every": 1, "target": 0.01, "stop": True}, "compute.threads": 1}
    assert regrow.train("digits-rigl", settings)["step"] == 1
    assert ", which has finished" in render(regrow.plan("digits-rigl", settings))


def test_the_command_prints_text_or_json():
    arguments = ["plan", "digits-rigl", "--layout.replicas", "3", "--layout.stages", "2", "--batch.size", "100"]
    text, data = (
        CliRunner().invoke(main, arguments + more, catch_exceptions=False).stdout for more in ([], ["--json"])
    )
    for line in (
        "a step: 100 samples, as 3 micro-batches of 32 and 1 of 4",
        "replica 2: nothing",
        "Layout: 3 replicas x 2 stages on 6 processes",
        f"Run folder: {json.loads(data)['out']}",
        "warning: a step has 4 micro-batches, too few",
    ):
        assert line in text
    assert yaml.safe_load(text.partition("\n\n")[0].removeprefix("Config")) == json.loads(data)["config"]
