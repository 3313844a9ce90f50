"""The tables and curves of a report, and where it is written."""

import json
import math
import os
import re
import shutil
import statistics
import subprocess
from random import Random

import pytest
from mutations import with_odd_value
from report_cases import Page, logged_run
from run_cases import checkpoint_at, make_run, saved, snapshot

import regrow
from regrow.base.errors import InputError
from regrow.runs.folder import RunFolder

HOSTILE = ["<script>alert(1)", "[red]a", '=SUM(1,"2")', "<!--<img src=x>", "{{ 7 * 7 }}&amp;"]


def finished(accuracy):
    return {"step": 3, "val": {"count": 10, "accuracy": accuracy}}


def test_seeds_are_grouped_as_mean_and_sample_deviation(tmp_path):
    for seed, accuracy in enumerate([0.80, 0.85, 0.96]):
        losses = [4 + seed, 2 + 2 * seed, 1]
        logged_run(tmp_path / f"rigl-{seed}", losses, result=finished(accuracy), seed=seed, sparsity={"density": 0.1})
    logged_run(tmp_path / "dense", [3, 2, 1], result=finished(0.9), sparsity=None)
    page = Page(tmp_path, tmp_path)

    dense, rigl = page.csv
    assert (rigl["name"], rigl["runs"], rigl["seed"], rigl["sparsity.density"]) == ("rigl-*", "3", "0, 1, 2", "0.1")
    assert float(rigl["val.accuracy"]) == pytest.approx(0.87)
    assert float(rigl["val.accuracy.std"]) == pytest.approx(statistics.stdev([0.80, 0.85, 0.96]))
    assert (dense["name"], dense["val.accuracy"], dense["val.accuracy.std"]) == ("dense", "0.9", "")
    assert page.row("rigl-*")[:3] == ["3", "3", "0.87 ± 0.082"]
    assert page.rows[2][0] == "rigl-* sparsity.density: 0.1"
    assert page.row("sparsity.density")[1] == "0.1"
    assert not any(row[0] in ("task", "out") for row in page.rows)
    assert page.curves("train.loss")[1]["mean"] == [[1, 2, 5, 4, 6], [2, 4, 4, 2, 6], [3, 6, 1]]


def test_only_another_seed_joins_a_group(tmp_path):
    logged_run(tmp_path / "a", seed=0)
    logged_run(tmp_path / "b", seed=1, log={"patterns": True})
    logged_run(tmp_path / "c", seed=0)
    logged_run(tmp_path / "d", seed=2, layout={"replicas": 2})
    assert Page([tmp_path, tmp_path / "a"], tmp_path).data["groups"] == ["a and 1 more", "c", "d"]


def test_an_unfinished_or_diverged_seed_does_not_flatter_its_group(tmp_path):
    logged_run(tmp_path / "s0", [4, 2, 1], result=finished(0.9))
    logged_run(tmp_path / "s1", [6, math.nan], seed=1)
    page = Page(tmp_path, tmp_path)
    assert page.row("s*")[:3] == ["1 +1 unfinished", "3", "0.9"]
    assert [point[2] for point in page.curves("train.loss")[0]["mean"]] == [5, None, 1]
    assert "not finite" in Page(tmp_path / "s1", tmp_path).row("s1")


def test_everything_logged_is_charted_against_steps_and_seconds(tmp_path):
    train = {"loss": 3, "loss_std": 1, "mlm_accuracy": 0.5}
    line = {"step": 10, "seconds": 1.5, "train": train, "lr": 1e-7, "tokens_per_second": 900, "memory": 3 << 20}
    others = [{"step": 10, "seconds": 1.5, "val": {"count": 7, "loss": 2}}, {"step": 10, "regrowth": {"moved": 0.25}}]
    page = Page(logged_run(tmp_path / "a", records=[line, *others]), tmp_path)
    assert {chart["title"]: chart["groups"][0]["runs"]["a"] for chart in page.data["charts"]} == {
        "Training loss": [[10, 1.5, 3]],
        "Validation loss": [[10, 1.5, 2]],
        "Training mlm accuracy": [[10, 1.5, 0.5]],
        "Learning rate": [[10, 1.5, 1e-7]],
        "Turnover at each regrowth": [[10, None, 25]],
        "Tokens a second": [[10, 1.5, 900]],
        "Peak memory of the largest process": [[10, 1.5, 3]],
    }


def test_the_curve_is_the_mean_over_the_logged_window(tmp_path):
    for window in (1, 2):
        settings = {"train.steps": 3, "log.every": 1, "log.window": window, "log.progress": False, "compute.threads": 1}
        regrow.train("digits-rigl", settings | {"out": tmp_path / str(window)})
    ones, twos = Page(tmp_path, tmp_path).curves("train.loss")
    a, b, c = (point[2] for point in ones["runs"]["1"])
    assert [point[2] for point in twos["runs"]["2"]] == pytest.approx([a, (a + b) / 2, (b + c) / 2], rel=1e-4)


def test_a_long_run_makes_a_small_page_that_keeps_its_spike_and_its_end(tmp_path):
    run, losses = logged_run(tmp_path / "long"), [1.0] * 30_000
    losses[12_345], losses[-1] = 99.0, 0.5
    lines = [json.dumps({"step": step, "seconds": step, "train": {"loss": x}}) for step, x in enumerate(losses, 1)]
    (run / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    page = Page(run, tmp_path)
    points = page.curves("train.loss")[0]["runs"]["long"]
    assert (len(points), points[-1]) == (400, [30_000, 30_000, 0.5])
    assert [point[3:] for point in points if len(point) > 3] == [[1, 99]]
    assert page.file.stat().st_size < 50_000


def test_a_live_run_is_read_without_its_lock_and_left_as_it_is(tmp_path):
    run = logged_run(tmp_path / "live", [4, 2])
    with RunFolder(run), (run / "metrics.jsonl").open("a") as metrics:
        print('{"step": 3, "train": {"loss": 1', end="", file=metrics, flush=True)
        before = snapshot(run)
        page = Page(run, tmp_path)
        assert snapshot(run) == before
    assert page.curves("train.loss")[0]["runs"] == {"live": [[1, 2, 4], [2, 4, 2]]}
    assert page.row("live")[:2] == ["1 unfinished", "2"]
    assert "No metrics have been logged" in Page(logged_run(tmp_path / "new"), tmp_path).text


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    for number, name in enumerate(HOSTILE):
        line = {"step": 1, "val": {f"</script>{name}": 1}}
        logged_run(tmp_path / "runs" / name, records=[line], model={"name": name}, batch={"size": number})
    page = Page(tmp_path / "runs", tmp_path)
    assert sorted(page.data["groups"]) == sorted(page.row("model.name")) == sorted(HOSTILE)
    assert [element["tag"] for element in page.elements if element["tag"] in ("script", "img")] == ["script"] * 2
    in_csv = sorted(f"'{name}" if name[0] == "=" else name for name in HOSTILE)
    assert sorted(row["name"] for row in page.csv) == sorted(row["model.name"] for row in page.csv) == in_csv
    addresses = [element[key] for element in page.elements for key in ("src", "href") if key in element]
    assert {address.partition(":")[0] for address in addresses} == {"data"}


def test_no_code_that_a_run_names_is_imported(tmp_path):
    (tmp_path / "task.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"task": f"{tmp_path}/task.py:make", "sparsity": {"method": f"{tmp_path}/task.py:rule"}}
    assert "task.py:make" in Page(make_run(tmp_path / "a", checkpoint_at(5, config=config)), tmp_path).text
    assert not (tmp_path / "ran").exists()


def test_the_page_holds_no_path_of_this_machine_and_still_tells_data_apart(tmp_path):
    runs = []
    for seed, place in enumerate(["secret/one", "secret/two", "private/deep/two"]):
        root = tmp_path / place
        args = {"flags": f"--vocab={root}/vocab.txt -v", "maps": [{f"{root}/a b": "~secret/x"}], "hub": "org/bert"}
        settings = {"data": {"path": [f"{root}/train.txt"]}, "model": {"args": args, "pretrained": "../secret/bert"}}
        runs.append(logged_run(root / "run", [1], seed=seed, task=f"{root}/task.py:make", **settings))
    page = Page(runs, tmp_path)
    everything = page.file.read_text(encoding="utf-8") + json.dumps([page.csv, page.data])
    assert [word for word in (tmp_path.name, "secret", "private") if word in everything] == []
    assert page.data["groups"] == ["one/run", "two/run", "two/run (2)"]
    assert page.row("data.path") == ['["…/train.txt"]', '["…/train.txt (2)"]', '["…/train.txt (3)"]']
    assert page.row("model.args.flags")[0] == "--vocab=…/vocab.txt -v"
    assert "org/bert" in page.text


def test_runs_far_apart_are_named_by_their_own_folders(tmp_path):
    runs = [logged_run(tmp_path / "home/ann/a"), logged_run(tmp_path / "scratch/b")]
    assert Page(runs, tmp_path).data["groups"] == ["a", "b"]


def test_only_an_earlier_report_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = make_run(tmp_path / "a", checkpoint_at(5))
    assert regrow.report(logged_run(tmp_path / "b")).resolve() == tmp_path / "report.html"
    assert "<h1>a</h1>" in regrow.report([str(run)], tmp_path).read_text()
    (tmp_path / "mine.html").write_text("<p>mine")
    before = snapshot(tmp_path)
    refusals = {"mine.html": "not a file that regrow", "a/result.json": "a run's own", "mine.html/x": "cannot write"}
    for to, message in refusals.items():
        with pytest.raises(InputError, match=message):
            regrow.report(run, to)
    for runs, message in ([], "needs a run"), ("gone", "does not exist"), (saved(run, 5), "the run that it is part of"):
        with pytest.raises(InputError, match=message):
            regrow.report(runs)
    assert snapshot(tmp_path) == before


@pytest.mark.filterwarnings("error")
def test_odd_values_in_a_runs_files_spoil_no_other_run(tmp_path):
    line = {"step": 2, "seconds": 1, "train": {"loss": 1}, "val": {"loss": 1}, "memory": 5, "samples_per_second": 2}
    random, good, odd = Random(0), logged_run(tmp_path / "good", [4, 2]), logged_run(tmp_path / "odd", seed=1)
    for _ in range(40):
        (odd / "metrics.jsonl").write_text("".join(json.dumps(with_odd_value(line, random)) + "\n" for _ in range(4)))
        (odd / "result.json").write_text(json.dumps(with_odd_value(line, random)))
        assert Page([good, odd], tmp_path).curves("train.loss")[0]["runs"]["good"] == [[1, 2, 4], [2, 4, 2]]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_curves_and_keeps_names_as_text(tmp_path):
    logged_run(tmp_path / "a", [4, 2, math.nan, 1, 1], records=[{"step": 5, "val": {"<b>x": 1}}])
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    address = Page(tmp_path / "a", tmp_path).file.as_uri()
    drawn = subprocess.run([*command, address], capture_output=True, text=True, check=True, timeout=120).stdout
    before_gap, after_gap, _ = re.findall(r'<path class="line" d="M([^"]*)"', drawn)
    (_, four), (_, two), (_, one), _ = (map(float, point.split()) for point in f"{before_gap}L{after_gap}".split("L"))
    assert two - four == pytest.approx(2 * (one - two), abs=0.3)
    assert four < one
    assert "<h3>Validation &lt;b&gt;x" in drawn
