import logging

import pytest
from corpus_files import write_shard
from language_cases import counted, tiny_task

from regrow import InputError
from regrow.data.corpus.metadata import metadata_among


def left_out(folder, names, named=()):
    files = [folder / name for name in names]
    return [file.name for file in metadata_among(files, [folder, *(folder / name for name in named)])]


def test_a_downloaded_corpus_trains_and_validates_on_its_shards_alone(tmp_path, caplog):
    write_shard(tmp_path / "en/c4-train.00000-of-00003.json.gz", ["a" * 20, None])
    write_shard(tmp_path / "en/c4-train.00001-of-00003.jsonl.zst", ["", "b" * 20])
    write_shard(tmp_path / "en/c4-train.00002-of-00003.parquet", ["c" * 20])
    write_shard(tmp_path / "en/c4-validation.00000-of-00001.json.gz", ["dd", "e"])
    write_shard(tmp_path / "en/c4-test.00000-of-00001.parquet", ["f"])
    (tmp_path / "README.md").write_text("# C4")
    (tmp_path / "en/dataset_info.json").write_text('{\n  "splits": {}\n}')
    with caplog.at_level(logging.INFO, "regrow"):
        task = tiny_task(path=tmp_path)
    assert task.train.corpus["tokens"].tobytes() == b"".join(b"\xff" + letter * 20 for letter in (b"a", b"b", b"c"))
    assert bytes(counted(task.val)) == b"dd\xffe"
    assert f"describe the corpus: {tmp_path / 'README.md'}, {tmp_path / 'en/dataset_info.json'}." in caplog.text


def test_names_tell_metadata_from_text(tmp_path):
    metadata = ["README", "LICENSE-2.0.txt", "SHA256SUMS", "a.jsonl.md5", "c4.py", "_SUCCESS", "pile_stats.json"]
    text = ["license-00001.jsonl", "citation_intent.parquet", "readme.json.gz", "stats-00.json", "emma.txt", "notes.md"]
    assert left_out(tmp_path, metadata + text) == metadata


def test_a_readme_or_a_script_is_text_if_it_is_named_or_no_shards_lie_beside_it(tmp_path):
    assert left_out(tmp_path, ["README.md", "a.py", "b.txt", "dataset_info.json"]) == ["dataset_info.json"]
    assert left_out(tmp_path, ["README.md", "a.py", "b.jsonl"], named=["README.md"]) == ["a.py"]
    files = [tmp_path / "code/a.py", tmp_path / "web/a.py", tmp_path / "web/a.jsonl"]
    assert metadata_among(files, [tmp_path / "code", tmp_path / "web"]) == [tmp_path / "web/a.py"]


def test_a_folder_of_metadata_alone_is_refused(tmp_path):
    (tmp_path / "dataset_info.json").write_text("{}")
    with pytest.raises(InputError, match=r"data.path holds only files that describe a corpus .*dataset_info"):
        tiny_task(path=tmp_path)
