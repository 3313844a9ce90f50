import struct

import pytest
from corpus_files import json_lines, write_parquet, write_shard
from language_cases import prose

from regrow import InputError
from regrow.data.formats.documents import read_pieces
from regrow.data.formats.opening import zstd


def texts_of(path, key="text"):
    pieces = read_pieces([path], key)
    return "".join("\f" * piece.opens_document + piece.text for piece in pieces).split("\f")[1:]


@pytest.mark.parametrize("name", ["a.jsonl", "c4-train.00000-of-01024.json.gz", "00.jsonl.zst", "a.snappy.parquet"])
def test_every_format_gives_the_same_documents_and_tracks_all_its_bytes(tmp_path, name):
    path = write_shard(tmp_path / name, ["one\r\ntwo", None, "", prose(600), " ", "null"])
    assert texts_of(path) == ["one\ntwo", prose(600), " ", "null"]
    read = []
    assert all(piece.in_record for piece in read_pieces([path], "text", read.append))
    assert sum(read) == path.stat().st_size


def test_zstd_is_read_through_all_its_frames_and_with_the_longest_window(tmp_path):
    skippable = struct.pack("<II", 0x184D2A50, 4) + bytes(4)  # as pzstd writes before each frame
    long = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    frames = zstd.compress(json_lines(["a"])), long.compress(json_lines(["b"])) + long.flush()
    (tmp_path / "A.JSONL.ZSTD").write_bytes(b"".join(skippable + frame for frame in frames))
    assert texts_of(tmp_path / "A.JSONL.ZSTD") == ["a", "b"]


def test_parquet_keeps_its_order_over_many_row_groups(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", "SELECT range::TEXT AS text FROM range(7000)", row_group_size=2048)
    assert texts_of(path) == list(map(str, range(7000)))


@pytest.mark.parametrize(
    ("query", "key", "texts"),
    [
        ("SELECT 'raw'::BLOB AS text", "text", ["raw"]),
        ("SELECT NULL AS text", "text", []),
        ("SELECT 'a' AS text WHERE false", "text", []),
        ("""SELECT 'a' AS text, 'b' AS "the ""real"".text" """, 'the "real".text', ["b"]),
    ],
)
def test_parquet_columns_of_other_kinds(tmp_path, query, key, texts):
    assert texts_of(write_parquet(tmp_path / "a.parquet", query), key) == texts


def test_a_parquet_files_name_is_no_pattern_and_its_folder_no_column(tmp_path):
    write_shard(tmp_path / "text=x/a1.parquet", ["other"])
    assert texts_of(write_shard(tmp_path / "text=x/a[1].parquet", ["mine"])) == ["mine"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT 'a' AS Text", r"a\.parquet has no column 'text', which data.text_key names; did you mean 'Text'"),
        ("SELECT unnest([NULL, 5]) AS text", r"a\.parquet, row 2: 'text' is not a string"),
    ],
)
def test_parquet_without_the_text_is_refused(tmp_path, query, message):
    with pytest.raises(InputError, match=message):
        texts_of(write_parquet(tmp_path / "a.parquet", query))


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.parquet"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_shard_that_was_cut_short_is_refused(tmp_path, name, kept):
    path = write_shard(tmp_path / name, prose(600).splitlines())
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name}.*download it again"):
        texts_of(path)


@pytest.mark.parametrize(("name", "message"), [("a.jsonl.zst", r"add \.zst"), ("a.parquet", r"suffix \.parquet")])
def test_a_shard_that_lost_its_suffix_is_not_taken_for_text(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        texts_of(write_shard(tmp_path / name, ["a"]).rename(tmp_path / "a"))
