"""What W&B has of an offline run that was killed. A kill leaves its file without the last blocks."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
from tracker_records import wandb_records, wandb_values
from training_cases import TAGGING, lines_of, train

from regrow.runs.trackers import weights_and_biases
from regrow.runs.trackers.entry import Entry
from regrow.runs.trackers.weights_and_biases import WeightsAndBiases

BLOCK = 32768
SETTINGS = {"log.trackers": "wandb", "log.histograms": 1, "checkpoint.every": 3}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """It has logged eight steps, and saved six."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "home"))
    import wandb

    # Folders are named by the second. Here every start falls in the same one.
    monkeypatch.setattr(wandb.Settings, "timespec", property(lambda _: "20260101_000000"))
    train(TAGGING, tmp_path / "run", SETTINGS, stop_at=8)
    wandb.teardown()
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000008")
    yield tmp_path / "run"
    wandb.teardown()


def file_of(run):
    [file] = run.glob("wandb/offline-run-*/*.wandb")
    return file


def rows_of(run):
    return [wandb_values(history.item) for history in wandb_records(run, "history")]


def test_the_steps_that_a_kill_cut_off_are_sent_on_a_resume(run):
    os.truncate(file := file_of(run), file.stat().st_size // 2 // BLOCK * BLOCK)
    note = run / "wandb/regrow.json"
    note.write_text(json.dumps(json.loads(note.read_text()) | {"step": 0}))  # as it was when the run began
    assert 0 < rows_of(run)[-1]["_step"] < 6
    train(TAGGING, run, SETTINGS)
    rows = rows_of(run)
    for kind in ("train", "val"):
        sent = {(row["_step"], row[f"{kind}/loss"]) for row in rows if f"{kind}/loss" in row}
        assert sent == {(line["step"], line[kind]["loss"]) for line in lines_of(run, kind)}
    assert [row["_step"] for row in rows if "weights/embed.weight/mean" in row][-3:] == [7, 8, 9]


def test_a_start_that_was_synced_and_cleared_away_is_not_sent_again(run):
    shutil.rmtree(file_of(run).parent)
    train(TAGGING, run, SETTINGS)
    assert [row["_step"] for row in rows_of(run)] == [9]


def test_starts_in_quick_succession_each_keep_their_own_file(run):
    for step in 9, 10, 11:
        tracker = WeightsAndBiases(run, step - 1, {})
        tracker.write(Entry.of(step, {"train": {"loss": 1.0}}, {}, None))
        tracker.close(failed=False)
    assert len(list(run.glob("wandb/offline-run-*/*.wandb"))) == 4
    assert [row["_step"] for row in rows_of(run)] == list(range(1, 12))


def test_a_step_counts_as_sent_once_it_has_had_ten_seconds_or_the_run_has_closed(run, monkeypatch):
    clock, noted = SimpleNamespace(monotonic=lambda: 0), []
    monkeypatch.setattr(weights_and_biases, "time", clock)
    tracker = WeightsAndBiases(run, 8, {})
    for step, second in enumerate([5, 10, 15, 20, 25], 9):
        clock.monotonic = lambda second=second: second
        tracker.write(Entry.of(step, {"train": {"loss": 1.0}}, {}, None))
        noted.append(json.loads((run / "wandb/regrow.json").read_text())["step"])
    tracker.close(failed=False)
    assert noted == [8, 8, 8, 10, 10]
    assert json.loads((run / "wandb/regrow.json").read_text())["step"] == 13
