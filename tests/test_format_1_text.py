"""Runs on text that version 0.1.0 stored, which keep its split and their vocabulary. Never make them again.

That version trained on every file of a folder, `valid.txt` and `test.txt` too, and held out the last tokens or records.
It stopped each run at step 2 of 4, and gave the scores here. Other processors round otherwise.
"""

import shutil
from pathlib import Path

import pytest

import regrow
from regrow.runs.checkpoint import read_checkpoint

# The data, the tokens or sequences that validate, and the validation loss at steps 2 and 4.
RUNS = {
    "bytes": ("text", 86, 5.5344025, 5.5155922),
    "bpe": ("text", 65, 5.5195639, 5.5156301),
    "wordpiece": ("text", 4, 5.0220070, 5.0171603),
    "tfrecord": ("records", 3, 4.5132269, 3.8602524),
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(Path(__file__).parent / "data/format-1-text", tmp_path / "stored")


@pytest.mark.parametrize("name", RUNS)
def test_it_scores_and_resumes_as_it_did(stored, name):
    data, count, at_first, at_the_end = RUNS[name]
    run, moved = stored / name, {"data.path": str(stored / data)}
    files = read_checkpoint(run).files
    [result] = regrow.evaluate(run, moved)["results"]
    assert (result["val"]["count"], result["val"]["loss"]) == (count, pytest.approx(at_first, rel=1e-5))

    regrow.train(run / "config.yaml", moved | {"out": str(run)}, stop_at=3)  # its own checkpoint keeps the split too
    val = regrow.train(run / "config.yaml", moved | {"out": str(run)})["val"]
    assert (val["count"], val["loss"]) == (count, pytest.approx(at_the_end, rel=1e-5))
    assert read_checkpoint(run).files.items() >= files.items()


def test_a_readme_beside_shards_stays_in_its_text(stored):
    """The same bytes in the same order as the stored run's files, under the names of a published corpus."""
    (stored / "text/test.txt").rename(stored / "text/README.md")
    (stored / "text/z.jsonl").write_text('{"text": null}')
    settings = {"data.path": str(stored / "text")}
    [result] = regrow.evaluate(stored / "bytes", settings)["results"]
    assert (result["val"]["count"], result["val"]["loss"]) == (86, pytest.approx(RUNS["bytes"][2], rel=1e-5))


def test_its_weights_start_a_run_on_a_corpus_whose_metadata_it_would_have_refused(stored):
    (stored / "text/dataset_info.json").write_text('{\n  "splits": {}\n}')
    settings = {"data.path": str(stored / "text"), "out": str(stored / "tuned")}
    result = regrow.train(stored / "bytes/config.yaml", settings, from_checkpoint=stored / "bytes")
    assert result["val"]["count"] == (stored / "text/valid.txt").stat().st_size


def test_its_weights_keep_the_split_only_on_the_text_that_trained_them(stored):
    def validated(out, **start):
        settings = {"data.path": str(stored / "text"), "out": str(stored / out)}
        return regrow.train(stored / "bytes/config.yaml", settings, **start)["val"]["count"]

    valid_txt = (stored / "text/valid.txt").stat().st_size
    assert validated("new") == valid_txt
    assert validated("same text", from_checkpoint=stored / "bytes") == 86
    (stored / "text/train.txt").write_text("Other text altogether. " * 9)
    assert validated("other text", from_checkpoint=stored / "bytes") == valid_txt
