"""The commands, from their words to their output and exit status."""

import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from idx_files import write_split
from safetensors.torch import load_file

import regrow
from regrow.cli.main import main

SHORT = "--train.steps 6 --sparsity.every 2 --model.hidden [8] --batch.size 8 --batch.micro 4 --compute.threads 1"


def run(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The working folder of these tests, with a data set and a finished run whose name looks like markup."""
    folder = tmp_path_factory.mktemp("home")
    write_split(folder / "data", "train", 30)
    pixels, labels = write_split(folder / "data", "t10k", 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        trained = run(f"train fashion-rigl --data.path data {SHORT} --out '=[red]'")
        yield trained, torch.tensor(pixels), torch.tensor(labels)


def test_train_prints_its_result_on_stdout_and_all_else_on_stderr(home):
    result = json.loads(home[0].stdout)
    assert (result["step"], result["finished"], result["val"]["count"], result["out"]) == (6, True, 20, "=[red]")
    assert "=[red]" in home[0].stderr


def test_a_runs_own_config_trains_the_same_weights_through_a_stop(home):
    assert json.loads(run("train =[red]/config.yaml --out 007 --stop_at 3").stdout)["finished"] is False
    assert (
        json.loads(run("train 007/config.yaml").stdout)["weights_sha256"]
        == json.loads(home[0].stdout)["weights_sha256"]
    )
    assert run("compare 007 =[red]").stdout == "The same, bit for bit, at step 6.\n"


def test_from_goes_on_under_a_longer_recipe(home):
    line = "train =[red]/config.yaml --from =[red] --train.steps 8 --out longer --stop-at 7"
    assert json.loads(run(line).stdout)["from"]["step"] == 6


def test_compare_exits_with_1_and_names_the_cause_when_runs_differ(home):
    run("train =[red]/config.yaml --out other --optimizer.lr 0.2")
    assert "optimizer.lr: 0.1 against 0.2" in run("compare =[red] other", status=1).stdout
    assert json.loads(run("compare =[red] other --json", status=1).stdout)["same"] is False


def test_eval_gives_the_runs_own_score_as_json_csv_or_a_table(home):
    val = json.loads(home[0].stdout)["val"]
    [scored] = json.loads(run("eval =[red] --json").stdout)["results"]
    assert (scored["step"], scored["val"]) == (6, val)
    [row] = csv.DictReader(run("eval =[red] --csv --eval.micro 3").stdout.splitlines())
    assert (row["checkpoint"], float(row["accuracy"])) == ("'=[red]/checkpoints/step-00000006", val["accuracy"])
    assert run("eval =[red]").stdout.splitlines()[1].startswith("=[red]/checkpoints/step-00000006  ")


def test_an_export_scores_in_plain_pytorch_as_the_run_did(home):
    trained, pixels, labels = home
    weights = load_file(run("export =[red] --format safetensors --to dense/").stdout.strip())
    statistics = json.loads(Path("=[red]/checkpoints/step-00000006/files/pixels.json").read_text())
    x = (pixels.flatten(1).float() - statistics["mean"][0]) / statistics["std"][0]
    hidden = (x @ weights["hidden1.linear.weight"].T + weights["hidden1.linear.bias"]).relu()
    loss = torch.nn.functional.cross_entropy(
        hidden @ weights["head.linear.weight"].T + weights["head.linear.bias"], labels
    )
    assert loss.item() == pytest.approx(json.loads(trained.stdout)["val"]["loss"], rel=1e-5)


def test_a_report_goes_into_a_new_folder_that_ends_in_a_slash(home):
    assert run("report =[red] --to pages/").stdout == "pages/report.html\n"


def test_predict_continues_each_prompt(home):
    tiny = "--model '{width: 16, depth: 1, heads: 2, context: 8}' --train.steps 2 --eval.enabled no --compute.threads 1"
    run(f"train lm-dense {tiny} --data.generated 100 --out lm")
    shown = run("predict lm [red]a --max-tokens 3 --top_k 5")
    assert shown.stdout.startswith("[red]a")
    assert "p99" in shown.stderr
    results = json.loads(run("predict lm a b --max-tokens 3 --json").stdout)["results"]
    assert [each["prompt"] for each in results] == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train digits-rigel", "did you mean 'digits-rigl'"),
        ("train [red]x", "[red]x is neither"),
        ("train digits-rigl --sparsity.density 90", "give a fraction"),
        ("train digits-rigl --stopat 3", "--stop-at"),
        ("train digits-rigl --data.path nowhere", "nowhere does not exist"),
        ("train", "RECIPE"),
        ("eval nowhere", "nowhere"),
        ("eval =[red] --json --csv", "not both"),
        ("average =[red] --optimizer.lr 1", "--optimizer.lr: average takes settings of these sections only"),
        ("export =[red] --format pickle --to x", "safetensors"),
    ],
)
def test_bad_input_gets_a_few_lines_on_stderr_and_status_2(home, line, message):
    result = run(line, status=2)
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 5
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("error", "status"), [(regrow.Interrupted("saved"), 75), (regrow.RunError("diverged"), 1), (KeyboardInterrupt, 1)]
)
def test_a_stopped_job_sets_the_status_without_a_traceback(monkeypatch, error, status):
    def job(*_, **__):
        raise error

    monkeypatch.setattr("regrow.jobs.train.train", job)
    assert len(run("train digits-rigl", status).stderr.strip().splitlines()) == 1


def test_under_a_launcher_only_the_first_process_prints_the_result(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, prints in (("0", True), ("1", False)):
        monkeypatch.setenv("RANK", rank)
        assert ("digits-rigl  " in run("recipes").stdout) == prints


def test_help_lists_the_settings_that_a_command_takes():
    train, average = run("train --help").stdout, run("average -h").stdout
    assert all(flag in train for flag in ("--out", "--optimizer.lr", "--model.hidden", "--model.width", "--stop-at"))
    assert "--data.path" in average
    assert "--optimizer.lr" not in average


@pytest.mark.parametrize("line", ["--help", "train --help", "recipes", "train lm-rigl --seed x"])
def test_help_and_mistakes_do_not_wait_for_pytorch(line):
    command = [sys.executable, "-X", "importtime", "-m", "regrow", *line.split()]
    imports = subprocess.run(command, capture_output=True, text=True).stderr.split()
    assert "regrow.cli.main" in imports
    assert "torch" not in imports
