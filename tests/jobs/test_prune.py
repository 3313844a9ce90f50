"""`regrow prune`."""

import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import language_cases
import pretrain_cases
import pytest
import torch
from click.testing import CliRunner
from training_cases import QUIET, TAGGING, files_of, on_processes, tagging, train

import regrow
from regrow.cli.main import main
from regrow.runs.checkpoint import read_checkpoint

SHORT = QUIET | {"train.steps": 12}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    settings = {"sparsity": None, "model.hidden": [40, 25], "train.steps": 100}
    return train({"base": "digits-rigl"}, tmp_path_factory.mktemp("dense"), settings)


def kept(run):
    return sum(layer["blocks"] for layer in read_checkpoint(run).sparse.values())


def test_several_densities_each_start_from_the_one_above_and_learn_from_the_unpruned_model(dense, tmp_path):
    pruned = regrow.prune(dense["out"], [0.1, 0.25], SHORT | {"out": tmp_path})
    whole, quarter, tenth = pruned["results"]
    assert (whole["density"], whole["val"], whole["nonzeros"]) == (1, dense["val"], dense["nonzeros"])
    assert whole["bytes"] >= 4 * dense["nonzeros"]
    weights = 64 * 40 + 40 * 25
    assert [kept(each["out"]) for each in (quarter, tenth)] == [weights // 4, weights // 10]
    assert tenth["nonzeros"] == dense["nonzeros"] - weights + weights // 10
    assert whole["bytes"] > quarter["bytes"] > tenth["bytes"]
    assert min(each["latency_ms"] for each in pruned["results"]) > 0

    first, second = (read_checkpoint(each["out"]) for each in (quarter, tenth))
    assert first.state["teacher"] == second.state["teacher"] == dense["weights_sha256"]
    for name in first.sparse:
        assert torch.isin(second.model[f"{name}.positions"], first.model[f"{name}.positions"]).all()
    assert regrow.evaluate(tenth["out"])["results"][-1]["val"] == tenth["val"]
    assert {"1", "0.25", "0.1", "accuracy"} <= {node.text for node in ElementTree.parse(pruned["plot"]).iter()}

    before = files_of(tenth["out"])
    assert regrow.prune(dense["out"], [0.25, 0.1], SHORT | {"out": tmp_path})["results"][2]["val"] == tenth["val"]
    assert files_of(tenth["out"]) == before


def test_the_command_cuts_once_without_training_and_its_out_is_the_run(dense, tmp_path):
    arguments = ["prune", dense["out"], "--density", "0.5", "--train.steps", "0", "--out", str(tmp_path), "--json"]
    result = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)["results"][1]
    assert (result["out"], read_checkpoint(tmp_path).step, kept(tmp_path)) == (
        str(tmp_path),
        0,
        (64 * 40 + 40 * 25) // 2,
    )
    assert result["val"]["accuracy"] > dense["val"]["accuracy"] - 0.1


@pytest.mark.parametrize("densities", [["0.5", "0.2"], ["0.5,0.2"], ["0.5", "--density", "0.2"]])
def test_the_command_takes_a_list_of_densities_before_or_after_the_path(densities, monkeypatch):
    def job(path, density, overrides, **_):
        raise regrow.InputError(f"{path} {list(density)}")

    monkeypatch.setattr("regrow.jobs.prune.prune", job)
    for arguments in (["run", "--density", *densities], ["--density", *densities, "run"]):
        assert "run [0.5, 0.2]" in CliRunner().invoke(main, ["prune", *arguments]).stderr


@pytest.mark.parametrize(
    ("density", "settings", "message"),
    [
        (90, {}, "give a fraction below 1"),
        ([], {}, "from 1 to 50 densities"),
        (0.1, {"sparsity.density": 0.2}, "is what --density gives"),
        (0.1, {"sparsity": None}, "without sparsity"),
        (0.1, {"checkpoint": {"enabled": False}}, "leave out checkpoint.enabled"),
        ([0.2, 0.1], {"sparsity.blok": 4}, "sparsity.block"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(dense, tmp_path, density, settings, message):
    with pytest.raises(regrow.InputError, match=message):
        regrow.prune(dense["out"], density, settings | {"out": tmp_path / "out"})
    assert not (tmp_path / "out").exists()


def test_the_run_that_is_pruned_is_never_its_own_out(dense):
    before = files_of(dense["out"])
    for densities in ([0.1], [0.2, 0.1]):
        with pytest.raises(regrow.InputError, match="give another --out"):
            regrow.prune(dense["out"], densities, SHORT | {"out": dense["out"]})
    assert files_of(dense["out"]) == before


def test_a_users_task_needs_trust_or_the_function_itself(tmp_path):
    run = train(TAGGING, tmp_path / "dense", {"sparsity": None})["out"]
    settings = QUIET | {"sparsity.exclude": ["head"], "train.steps": 4}
    with pytest.raises(regrow.InputError, match="--trust-code"):
        regrow.prune(run, 0.2, settings)
    trusted = regrow.prune(run, 0.2, settings | {"out": tmp_path / "a"}, trust_code=True)
    given = regrow.prune(run, 0.2, settings | {"out": tmp_path / "b", "task": tagging})
    assert trusted["results"][1]["val"] == given["results"][1]["val"]


@pytest.mark.slow
def test_replicas_stages_and_a_kill_in_mid_schedule_give_the_same_bits(dense, tmp_path):
    def pruned(name, **layout):
        regrow.prune(
            dense["out"],
            0.1,
            SHORT | {"out": tmp_path / name, "layout": layout, "checkpoint": {"every": 3, "keep": None}},
        )

    pruned("alone")
    on_processes(2, {"replicas": lambda: pruned("replicas", replicas=2), "stages": lambda: pruned("stages", stages=2)})
    shutil.copytree(
        tmp_path / "stages", tmp_path / "killed", ignore=shutil.ignore_patterns("result.json", "step-*[269]")
    )
    pruned("killed")
    assert all(
        regrow.compare(tmp_path / "alone", tmp_path / name)["same_at"] == 12
        for name in ("replicas", "stages", "killed")
    )


def with_two_embeddings(config):
    """The output layer shares the first."""
    task = tagging(config)
    task.model.first.add_module("spare", torch.nn.Embedding(3, 2))
    return task


def test_the_default_length_rate_distribution_and_frozen_tables(tmp_path, monkeypatch):
    monkeypatch.setattr("regrow.jobs.prune.recipe._LEAST_STEPS", 9)
    recipe = TAGGING | {"task": f"{__file__}:with_two_embeddings"}
    source = train(recipe, tmp_path / "dense", {"sparsity": None, "train.steps": 2, "optimizer.lr": 1e-4})["out"]
    regrow.prune(source, 0.25, QUIET | {"out": tmp_path / "pruned"}, trust_code=True)
    after = read_checkpoint(tmp_path / "pruned")
    assert (after.step, after.config["optimizer"]["lr"]) == (9, 4e-4)
    for layer in after.sparse.values():
        assert layer["blocks"] == pytest.approx(0.25 * layer["in_features"] * layer["out_features"], abs=1)
    assert after.config["optimizer"]["freeze"] == ["first.spare"]


def test_each_default_gives_way_to_a_flag(dense, tmp_path):
    flags = "--distill.temperature 4 --sparsity.start_density 0.8 --eval.patience 9 --sparsity.block 4x1"
    arguments = [
        "prune",
        dense["out"],
        "--density=0.2",
        *flags.split(),
        "--train",
        "{steps: 4}",
        "--out",
        str(tmp_path),
    ]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    config = read_checkpoint(tmp_path).config
    assert (config["distill"]["temperature"], config["eval"]["patience"], config["train"]["steps"]) == (4, 9, 4)
    assert (config["sparsity"]["start_density"], config["sparsity"]["block"]) == (0.8, [4, 1])


def test_a_model_that_was_cut_once_trains_on_from_its_real_density_and_blocks(dense, tmp_path, monkeypatch):
    monkeypatch.setattr("regrow.jobs.prune.recipe._LEAST_STEPS", 6)
    once = {"train.steps": 0, "sparsity.block": 4, "sparsity.exclude": ["hidden2.*"], "out": tmp_path / "once"}
    regrow.prune(dense["out"], 0.5, QUIET | once)
    for density, settings, message in (0.6, {}, "has the density 0.5"), (0.2, {"sparsity.block": 1}, "has blocks of 4"):
        with pytest.raises(regrow.InputError, match=message):
            regrow.prune(tmp_path / "once", density, settings)
    results = regrow.prune(tmp_path / "once", 0.2, QUIET | {"out": tmp_path / "more"})["results"]
    more = read_checkpoint(tmp_path / "more")
    assert ([each["density"] for each in results], more.step, [*more.sparse]) == ([0.5, 0.2], 6, ["hidden1.linear"])


def without_validation(config):
    return replace(tagging(config), val=None)


def test_the_sources_schedule_and_frozen_layers_are_left_behind_and_it_needs_no_validation(tmp_path):
    own = {
        "sparsity": None,
        "schedule.duration": 1,
        "optimizer.freeze": ["first"],
        "eval.every": None,
        "train.steps": 2,
    }
    source = train(TAGGING | {"task": f"{__file__}:without_validation"}, tmp_path / "dense", own)["out"]
    results = regrow.prune(source, 0.5, SHORT | {"out": tmp_path / "pruned"}, trust_code=True)["results"]
    config = read_checkpoint(tmp_path / "pruned").config
    assert (config["schedule"]["duration"], config["optimizer"]["freeze"], results[1]["val"]) == (None, [], {})


@pytest.mark.parametrize("task", ["language", "bert-pretrain"])
def test_layers_are_taken_out_of_a_run_that_names_its_depth(task, tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    pretrain_cases.write_corpus(tmp_path)
    (text := tmp_path / "text.txt").write_text(text.read_text()[:6000])
    recipe = language_cases.tiny_recipe(text) if task == "language" else pretrain_cases.tiny_recipe(tmp_path)
    source = train(recipe, tmp_path / "dense", {"sparsity": None, "train.steps": 1})["out"]
    settings = QUIET | {"model.keep_layers": 1, "train.steps": 2, "out": tmp_path / "pruned"}
    pruned = regrow.prune(source, 0.5, settings)["results"][1]
    assert len(read_checkpoint(pruned["out"]).sparse) == {"language": 4, "bert-pretrain": 6}[task]
    assert regrow.evaluate(pruned["out"])["results"][-1]["val"] == pruned["val"]
