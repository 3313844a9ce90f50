"""Asking for a run's best checkpoint, in every job that takes a run."""

import json

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from run_cases import saved
from safetensors.torch import load_file

import regrow
from regrow.cli.main import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has two checkpoints, and its result names the first as the best."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    each_step = {"train.steps": 2, "eval.every": 1, "checkpoint.every": 1, "checkpoint.keep": None}
    result = regrow.train("digits-rigl", each_step | {"compute.threads": 1, "out": folder})
    result["sweep"]["best"]["step"] = 1
    (folder / "result.json").write_text(json.dumps(result))
    return folder


def command(*words):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def test_load_and_export_give_its_weights(run, tmp_path):
    best, last = (load_file(saved(run, step) / "model.safetensors")["head.linear.bias"] for step in (1, 2))
    assert not best.equal(last)
    assert regrow.load(run, best=True).head.linear.bias.equal(best)
    assert regrow.load(run).head.linear.bias.equal(last)
    assert load_file(command("export", run, "--best", "--to", tmp_path))["head.linear.bias"].equal(best)


def test_predict_runs_it(run, tmp_path):
    Image.new("L", (8, 8), 200).save(image := tmp_path / "a.png")
    best, last = (regrow.predict(saved(run, step), image)["results"] for step in (1, 2))
    assert regrow.predict(run, image, best=True)["results"] == best != last
    assert json.loads(command("predict", run, image, "--best", "--json"))["results"] == best


def test_eval_scores_only_that_of_each_run(run):
    for path in run, run.parent:
        results = json.loads(command("eval", path, "--best", "--json"))["results"]
        assert [each["checkpoint"] for each in results] == [str(saved(run, 1))]


def test_what_is_not_a_run_has_no_best(run, tmp_path):
    for job in (
        lambda: regrow.evaluate("digits-rigl", best=True),
        lambda: regrow.evaluate(saved(run, 2), best=True),
        lambda: regrow.predict(tmp_path, "a.png", best=True),
        lambda: regrow.export(torch.nn.Linear(2, 2), tmp_path, best=True),
    ):
        with pytest.raises(regrow.InputError, match="best chooses among a run's checkpoints"):
            job()
