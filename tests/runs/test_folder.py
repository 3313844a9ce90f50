import errno
import json
import math
import os
import shutil
import signal
import stat
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from run_cases import checkpoint_at, make_run, rewrite_state, room_for, saved, snapshot
from safetensors import safe_open

from regrow.base.errors import InputError, RunError
from regrow.runs.folder import RunFolder, newest_step
from regrow.tasks.recipes import resolve

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def lines_of(run):
    return [json.loads(line, parse_constant=pytest.fail) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_new_folder_has_nothing_to_resume(tmp_path):
    path = tmp_path / "runs/new"
    assert newest_step(path) is None
    with RunFolder(path) as run:
        run.rewind(0)
        assert (run.stored_config(), run.result(), run.latest_checkpoint()) == (None, None, None)
    with RunFolder(path):
        pass


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml", "result.json", "checkpoints/epoch-1.pt"])
def test_a_folder_of_other_files_is_refused_untouched(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("task: mine\n")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=f"not a run folder.*{Path(name).parts[0]}"), RunFolder(tmp_path):
        pass
    with pytest.raises(InputError, match="is a file"), RunFolder(tmp_path / name):
        pass
    with pytest.raises(InputError, match="cannot be a run folder"), RunFolder(tmp_path / name / "run"):
        pass
    assert snapshot(tmp_path) == before


def test_litter_and_a_users_notes_in_a_run_do_no_harm(tmp_path):
    (tmp_path / ".DS_Store").touch()
    make_run(tmp_path, checkpoint_at(1))
    (tmp_path / "notes.txt").touch()
    (tmp_path / "checkpoints/step-best").mkdir()
    make_run(tmp_path, checkpoint_at(2))
    assert newest_step(tmp_path) == 2


@pytest.mark.parametrize("result", [None, {"step": 2, "train": {"loss": 0.5}}])
def test_entering_and_reading_change_nothing(tmp_path, result):
    make_run(tmp_path, checkpoint_at(1), checkpoint_at(2), records=[{"step": 1}], result=result)
    (saved(tmp_path, 2) / "state.json").unlink()
    before = snapshot(tmp_path)
    with RunFolder(tmp_path) as run:
        assert (run.result(), run.stored_config(), run.latest_checkpoint().step) == (result, {"task": "image"}, 1)
    assert snapshot(tmp_path) == before


def test_the_config_reads_back_the_same_here_in_any_yaml_reader_and_as_a_recipe(tmp_path):
    texts = ["1e-4", "007", "1_000", "0o7", "16.16", "no", "null", "~", "", "nan", ".inf", "2026-01-01", "a: b", "é\n"]
    shared = [1e-08, 1e22, 0.1 + 0.2, 10**20, -0.0, True, None]
    args = {"texts": texts, "a": shared, "b": shared, "500": {}}
    (tmp_path / "mine.py").write_text("def make(config): ...")
    plain = resolve({"task": f"{tmp_path}/mine.py:make", "model": {"args": args}, "out": "1e3"}).config.plain()
    assert plain["model"]["args"] == args
    with RunFolder(tmp_path / "run") as run:
        run.write_config(plain)
        assert repr(run.stored_config()) == repr(plain)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_bytes()) == plain
    assert repr(resolve(tmp_path / "run/config.yaml").config.plain()["model"]) == repr(plain["model"])


def test_a_broken_config_or_result_is_refused_by_name(tmp_path):
    make_run(tmp_path, checkpoint_at(1))
    for name in ("config.yaml", "result.json"):
        (tmp_path / name).write_text("{")
    with RunFolder(tmp_path) as run:
        with pytest.raises(InputError, match=r"config\.yaml cannot be read"):
            run.stored_config()
        with pytest.raises(InputError, match=r"result\.json cannot be read"):
            run.result()


def test_metrics_and_the_result_are_strict_json_at_once(tmp_path):
    with RunFolder(tmp_path) as run:
        run.log({"step": 1, "train": {"loss": math.nan, "spread": [math.inf, 1e-8]}})
        assert lines_of(tmp_path) == [{"step": 1, "train": {"loss": None, "spread": [None, 1e-8]}}]
        run.write_result({"val": {"loss": -math.inf}})
        assert run.result() == {"val": {"loss": None}}


@pytest.mark.parametrize("tail", ["", '{"step": 2, "tra', '{"step": 2}', "\0\0\0", '{"step": 3}\n{"step": 4}\n{"st'])
def test_rewinding_drops_later_and_torn_lines(tmp_path, tail):
    kept = [{"step": 1}, {"step": 2, "train": {}}, {"step": 2, "val": {}}]
    make_run(tmp_path, records=kept)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(tail)
    with RunFolder(tmp_path) as run:
        run.rewind(2)
        run.log({"step": 3})
    assert lines_of(tmp_path) == [*kept, {"step": 3}]


def test_patterns_are_saved_with_their_descriptions_and_rewound(tmp_path):
    with RunFolder(tmp_path) as run:
        for step in (0, 50, 100):
            run.save_pattern(step, {"hidden": torch.tensor([1, step + 2])}, {"hidden": {"block": 4}})
        run.rewind(50)
    assert names_in(tmp_path / "patterns") == ["step-00000000.safetensors", "step-00000050.safetensors"]
    with safe_open(tmp_path / "patterns/step-00000050.safetensors", "pt") as file:
        assert file.get_tensor("hidden").tolist() == [1, 52]
        assert json.loads(file.metadata()["sparse"]) == {"hidden": {"block": 4}}


def test_only_the_newest_are_kept_and_a_step_may_be_saved_twice(tmp_path):
    with RunFolder(tmp_path) as run:
        for step in (8, 9, 10, 10):
            run.save(checkpoint_at(step), keep=2)
    assert names_in(tmp_path / "checkpoints") == ["step-00000009", "step-00000010"]


def test_damaged_checkpoints_are_set_aside_and_outlast_retention(tmp_path, caplog):
    make_run(tmp_path, checkpoint_at(1), checkpoint_at(2))
    for evidence in (b"first", b"second"):
        (saved(tmp_path, 2) / "model.safetensors").write_bytes(evidence)
        with RunFolder(tmp_path) as run:
            run.rewind(run.latest_checkpoint().step)
            assert newest_step(tmp_path) == 1
            run.save(checkpoint_at(2), keep=2)
    with RunFolder(tmp_path) as run:
        run.save(checkpoint_at(3), keep=1)
    aside = sorted(path.read_bytes() for path in tmp_path.glob("checkpoints/*.damaged/model.safetensors"))
    assert aside == [b"first", b"second"]
    assert "step-00000002 is set aside" in caplog.text


def test_retention_never_prefers_a_damaged_checkpoint_to_a_whole_one(tmp_path):
    make_run(tmp_path, checkpoint_at(2), checkpoint_at(3))
    for step in (2, 3):
        (saved(tmp_path, step) / "state.json").unlink()
    with RunFolder(tmp_path) as run:
        run.save(checkpoint_at(2), keep=1)
        assert run.latest_checkpoint().step == 2


def test_a_newer_format_stops_a_resume_and_changes_nothing(tmp_path):
    rewrite_state(saved(make_run(tmp_path, checkpoint_at(1), checkpoint_at(2)), 2), format=2)
    before = snapshot(tmp_path)
    with RunFolder(tmp_path) as run, pytest.raises(InputError, match="upgrade regrow"):
        run.latest_checkpoint()
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("large", [{"model": {"w": torch.zeros(10**6)}}, {"files": {"large": bytes(4 * 10**6)}}])
def test_a_full_disk_is_explained_and_leaves_the_older_checkpoint(tmp_path, large):
    with RunFolder(make_run(tmp_path, checkpoint_at(1))) as run:
        with pytest.raises(RunError, match=r"could not write .*step-00000002.*room"), room_for(2 * 10**6):
            run.save(checkpoint_at(2, **large), keep=1)
        assert names_in(tmp_path / "checkpoints") == ["step-00000001"]
        assert run.latest_checkpoint().step == 1


def test_a_resume_needs_no_room_before_it_has_cleared_what_a_killed_save_left(tmp_path):
    make_run(tmp_path, checkpoint_at(1), records=[{"step": 1}, {"step": 2}])
    shutil.copytree(saved(tmp_path, 1), tmp_path / "checkpoints/.partial-1")
    with RunFolder(tmp_path) as run, room_for(0):
        run.write_config(run.stored_config())
        run.rewind(1)
    assert names_in(tmp_path / "checkpoints") == ["step-00000001"]


def save_and_be_killed(path, moment):
    """Save in a fork that dies at the given call to the file system. Returns whether it got that far."""
    if not (pid := os.fork()):
        calls = count()

        def die(event, _):
            if event.partition(".")[0] in ("open", "os", "shutil") and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            with RunFolder(path) as run:
                sys.addaudithook(die)
                run.save(checkpoint_at(2), keep=1)
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] != 0


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint_and_no_lock(tmp_path, caplog):
    resumed_from = []
    for moment in count():
        path = make_run(tmp_path / str(moment), checkpoint_at(1))
        if not save_and_be_killed(path, moment):
            break
        with RunFolder(path) as run:
            resumed_from.append(run.latest_checkpoint().step)
            run.rewind(resumed_from[-1])
        assert set(names_in(path / "checkpoints")) <= {"step-00000001", "step-00000002"}
    assert set(resumed_from) == {1, 2}
    assert not caplog.text


def test_metrics_and_every_file_reach_the_disk_before_the_checkpoint_has_its_name(tmp_path, monkeypatch):
    synced = {False: set(), True: set()}
    with RunFolder(make_run(tmp_path, records=[{"step": 1}])) as run:
        monkeypatch.setattr(os, "fsync", lambda file: synced[saved(tmp_path, 1).exists()].add(os.fstat(file).st_ino))
        folder = run.save(checkpoint_at(1), keep=None)
    assert {path.stat().st_ino for path in (tmp_path / "metrics.jsonl", folder, *folder.rglob("*"))} <= synced[False]
    assert folder.parent.stat().st_ino in synced[True]


def test_files_get_the_permissions_of_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        run = make_run(tmp_path / "run", checkpoint_at(1), records=[{"step": 1}], result={"step": 1})
    finally:
        os.umask(before)
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode) & 0o777) for path in run.rglob("*")} == {
        (True, 0o750),
        (False, 0o640),
    }


def test_a_live_run_keeps_out_its_own_process_and_others(tmp_path):
    other = [sys.executable, "-c", "import sys, pathlib, regrow.runs.lock as l; l.locking(pathlib.Path()).__enter__()"]
    with RunFolder(tmp_path / "run") as run:
        with pytest.raises(InputError, match="in use"), RunFolder(run.path):
            pass
        shutil.copytree(run.path, tmp_path / "backup")  # opens and closes the lock's file
        assert "in use" in subprocess.run(other, cwd=run.path, capture_output=True, text=True).stderr
    with RunFolder(tmp_path / "run"):
        pass


def test_a_process_that_is_held_up_still_takes_a_free_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("regrow.runs.lock.time", SimpleNamespace(monotonic=count(step=60).__next__))
    with RunFolder(tmp_path):
        pass


def test_a_fork_that_outlives_a_killed_run_does_not_hold_its_lock(tmp_path):
    script = """
import os, pathlib, sys
from regrow.runs.lock import locking
with locking(pathlib.Path()):
    if not os.fork():
        print("forked", flush=True)
    sys.stdin.read()
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdin=pipe, stdout=pipe) as run:
        assert run.stdout.readline() == b"forked\n"
        with pytest.raises(InputError, match="in use"), RunFolder(tmp_path):
            pass
        run.kill()
        run.wait()
        with RunFolder(tmp_path):
            pass


@pytest.fixture
def without_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)


WRITES = {
    "checkpoint": lambda run: run.save(checkpoint_at(5), keep=1),
    "metrics": lambda run: run.log({"step": 5}),
    "result": lambda run: run.write_result({"step": 5}),
    "pattern": lambda run: run.save_pattern(5, {"hidden": torch.tensor([1])}, {}),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("replaced", [False, True])
def test_a_run_whose_folder_was_deleted_stops_before_it_writes(tmp_path, write, replaced):
    with RunFolder(tmp_path / "run") as old:
        old.write_config({"task": "image"})
        shutil.rmtree(old.path)
        if replaced:
            make_run(old.path, checkpoint_at(1))
        before = snapshot(tmp_path)
        with pytest.raises(RunError, match="no longer this run's folder"):
            write(old)
    assert snapshot(tmp_path) == before


def test_a_checkpoint_of_other_weights_is_never_taken_for_the_runs_own(tmp_path):
    make_run(tmp_path, checkpoint_at(1))
    with RunFolder(tmp_path) as run:
        run.save(checkpoint_at(1, model={"weight": torch.zeros(1)}), keep=1)
        assert run.latest_checkpoint().model["weight"].tolist() == [0]


@pytest.mark.parametrize("first_to_write", [0, 1])
def test_without_file_locks_one_of_two_runs_stops(tmp_path, without_locks, first_to_write):
    with RunFolder(make_run(tmp_path)) as old:
        old.log({"step": 1})
        with RunFolder(tmp_path) as new:
            going, stopping = (old, new) if first_to_write == 0 else (new, old)
            going.log({"step": 2})
            with pytest.raises((InputError, RunError), match=r"in use|no longer this run's"):
                stopping.log({"step": 7})
            going.log({"step": 3})
    assert [line["step"] for line in lines_of(tmp_path)] == [1, 2, 3]


def test_a_run_that_is_read_only_is_told_to_be_copied(tmp_path, monkeypatch):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    make_run(tmp_path, checkpoint_at(1))
    monkeypatch.setattr("regrow.runs.folder.locking", read_only)
    with pytest.raises(InputError, match=r"not writable .* copy the run"), RunFolder(tmp_path):
        pass
