import os
from pathlib import Path

import pytest
import torch
from run_cases import checkpoint_at, make_run, snapshot
from safetensors.torch import save
from training_cases import QUIET, TAGGING, train

import regrow
from regrow.base.errors import InputError
from regrow.runs.outputs import destination


def test_only_a_job_with_a_default_name_takes_a_folder_or_makes_one(tmp_path):
    for to, reason in {tmp_path: "not an ordinary file", tmp_path / "new/file": "there is no folder"}.items():
        with pytest.raises(InputError, match=reason):
            destination(to, ".json")
    assert destination(tmp_path, ".json", "name") == tmp_path / "name.json"
    assert destination(f"{tmp_path}/new/", ".json", "name") == tmp_path / "new/name.json"
    assert destination(tmp_path / "new/file", ".json") == tmp_path / "new/file"


def test_a_tilde_is_home_only_where_it_names_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert destination("~/file", ".json") == tmp_path / "file"
    assert destination("~draft.json", ".json") == Path("~draft.json")


def test_a_runs_files_and_impossible_names_are_refused(tmp_path):
    run = make_run(tmp_path / "run", checkpoint_at(1))
    for to, reason in {run / "result.json": "a run's own files", run / ("x" * 300): "cannot write"}.items():
        with pytest.raises(InputError, match=reason):
            destination(to, ".json")


JOBS = {
    "export": (".safetensors", regrow.export),
    "report": (".html", regrow.report),
    "eval": (".json", lambda run, to: regrow.evaluate(run, QUIET, to=to, trust_code=True)),
    "average": ("", lambda run, to: regrow.average(run, to=to, trust_code=True)),
}
THEIRS = {
    ".safetensors": save({"producer": torch.ones(2)}, {"format": "pt"}),
    ".html": b"<!doctype html><p>regrow",
    ".json": b'{\n  "results": [\n    {\n      "checkpoint": "mine"}]}',
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(TAGGING, tmp_path_factory.mktemp("run"), stop_at=1)["out"]


@pytest.mark.parametrize("job", ["export", "report", "eval"])
def test_a_job_replaces_its_own_file_and_not_the_users(run, tmp_path, job):
    suffix, write = JOBS[job]
    (file := tmp_path / f"out{suffix}").touch()
    write(run, file)
    write(run, file)
    assert file.stat().st_size
    file.write_bytes(THEIRS[suffix])
    with pytest.raises(InputError, match="not a file that regrow wrote"):
        write(run, file)
    assert file.read_bytes() == THEIRS[suffix]


@pytest.mark.parametrize(
    ("job", "name"), [("export", "a.pt"), ("report", "a.csv"), ("eval", "a.CSV"), ("average", "a.safetensors")]
)
def test_a_suffix_of_another_format_is_refused(run, tmp_path, job, name):
    with pytest.raises(InputError, match=r"would (hold|be a folder).*give a name"):
        JOBS[job][1](run, tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_a_suffix_must_agree_with_the_format_and_a_number_is_none(run, tmp_path):
    for format, name in {"safetensors": "a.onnx", "onnx": "a.safetensors", "hf": "a.onnx"}.items():
        with pytest.raises(InputError, match="give a name"):
            regrow.export(run, tmp_path / name, format=format)
    assert regrow.export(run, tmp_path / "lr-0.1").is_file()


def test_a_link_stays_a_link(run, tmp_path):
    (link := tmp_path / "latest.safetensors").symlink_to(file := regrow.export(run, tmp_path))
    assert regrow.export(run, link) == file
    assert link.is_symlink()


@pytest.mark.parametrize("job", JOBS)
def test_a_read_only_folder_is_named_before_the_work(run, tmp_path, monkeypatch, job):
    access, before = os.access, snapshot(tmp_path)  # a mode would not stop root
    monkeypatch.setattr(os, "access", lambda path, *rest, **more: path != tmp_path and access(path, *rest, **more))
    with pytest.raises(InputError, match="is read-only; allow writing"):
        JOBS[job][1](run, tmp_path / "out")
    assert snapshot(tmp_path) == before
