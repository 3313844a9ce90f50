import bz2
import codecs
import gzip
import json
import lzma
import tracemalloc

import pytest
from language_cases import prose

from regrow import InputError
from regrow.data.formats import text as decoding
from regrow.data.formats.documents import find_files, read_pieces

TEXT = prose(600)


def pieces_of(path, content, key="text"):
    path.write_bytes(content)
    return list(read_pieces([path], key))


def documents(pieces):
    return "".join("\f" * piece.opens_document + piece.text for piece in pieces).split("\f")[1:]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_text_reads_as_the_clean_file(tmp_path, mark, encoding, line_end, pack):
    pieces = pieces_of(tmp_path / "saved.txt", pack(mark + TEXT.replace("\n", line_end).encode(encoding)))
    assert documents(pieces) == [TEXT]
    assert len(pieces) > 2
    assert pieces == pieces_of(tmp_path / "clean.txt", TEXT.encode())


@pytest.mark.parametrize(("name", "pack"), [("a.jsonl", bytes), ("A.JSON.GZ", gzip.compress)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_give_one_document_a_record_and_skip_empty_lines(tmp_path, name, pack, encoding):
    texts = ["one\u2028line", TEXT, "", None, "half \ud83c a pair\r\n"]
    lines = "\r\n\r\n".join(json.dumps({"id": 1, "body": text}) for text in texts) + "\r\n  \r\n"
    pieces = pieces_of(tmp_path / name, pack(lines.encode(encoding)), key="body")
    assert documents(pieces) == ["one\u2028line", TEXT, "half ? a pair\n"]


@pytest.mark.parametrize("word", ["word ", "x"])
def test_one_huge_line_streams(tmp_path, word):
    path = tmp_path / "line.txt"
    path.write_text(word * (5_000_000 // len(word)))
    read = []
    tracemalloc.start()
    total = sum(len(piece.text) for piece in read_pieces([path], "text", read.append))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == sum(read) == 5_000_000
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("old.txt", "un café noir".encode("cp1252"), r"old.txt is not UTF-8 text near .*caf.*iconv"),
        ("blob.tar", b"name" + bytes(500), "blob.tar is not text"),
        ("wiki.xml.bz2", bz2.compress(b"text"), "wiki.xml.bz2 is not text but compressed with bzip2"),
        ("en.txt.xz", lzma.compress(b"text"), "en.txt.xz is not text but compressed with xz"),
        ("paper.pdf", b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "paper.pdf is not text but a PDF"),
        ("cut.txt.gz", gzip.compress(TEXT.encode())[:-200], "cut.txt.gz is a damaged gzip file"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'{"Text": "a"}', "line 1 has no key 'text'.*data.text_key.*did you mean 'Text'"),
        ("a.jsonl", b'{"text": [1]}', "line 1: 'text' is not a string"),
        ("a.json", b'[{"text": "a"}]', "line 1 is not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        pieces_of(tmp_path / name, content)


def test_a_record_may_be_as_long_as_the_limit_and_no_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_LONGEST_LINE", len(record := b'{"text": "abc"}'))
    assert documents(pieces_of(tmp_path / "a.jsonl", record + b"\r\n" + record)) == ["abc", "abc"]
    with pytest.raises(InputError, match=r"a\.jsonl, line 2 has over 15 characters"):
        pieces_of(tmp_path / "a.jsonl", record + b"\n " + record)


def test_folders_give_their_files_once_in_name_order_without_clutter(tmp_path):
    for name in ["b.txt", "a/z.jsonl", "a/._z.jsonl", ".DS_Store", "__MACOSX/b.txt", "@eaDir/b.txt", ".hidden/b.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_files([tmp_path, tmp_path / "b.txt"], "data.path") == [tmp_path / "a/z.jsonl", tmp_path / "b.txt"]


def test_a_missing_path_or_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"data.val_path: .*gone.txt does not exist"):
        find_files([tmp_path / "gone.txt"], "data.val_path")
    with pytest.raises(InputError, match="there are no files in"):
        find_files([tmp_path], "data.path")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_is_read_or_refused_and_never_misread(tmp_path, encoding):
    assert documents(pieces_of(tmp_path / "a.txt", f"Go {TEXT}".encode(encoding))) == [f"Go {TEXT}"]
    with pytest.raises(InputError, match=r"a\.txt is not .*iconv"):
        pieces_of(tmp_path / "a.txt", ("привет " * 200).encode(encoding))
