from pathlib import Path

import pytest
from run_cases import checkpoint_at, make_run

from regrow.base.errors import InputError
from regrow.jobs.destination import destination


def test_only_a_job_with_a_default_name_takes_a_folder_or_makes_one(tmp_path):
    for to, reason in {tmp_path: "not an ordinary file", tmp_path / "new/file": "there is no folder"}.items():
        with pytest.raises(InputError, match=reason):
            destination(to)
    assert destination(tmp_path, "name") == tmp_path / "name"
    assert destination(f"{tmp_path}/new/", "name") == tmp_path / "new/name"
    assert destination(tmp_path / "new/file") == tmp_path / "new/file"


def test_a_tilde_is_home_only_where_it_names_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert destination("~/file") == tmp_path / "file"
    assert destination("~draft.json") == Path("~draft.json")


def test_a_runs_files_and_impossible_names_are_refused(tmp_path):
    run = make_run(tmp_path / "run", checkpoint_at(1))
    for to, reason in {run / "result.json": "a run's own files", run / ("x" * 300): "cannot write"}.items():
        with pytest.raises(InputError, match=reason):
            destination(to)
