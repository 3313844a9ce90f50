import gzip

import duckdb
import pytest

from regrow.base.errors import InputError
from regrow.data.formats.tables import read_table

ROWS = [("text", "label"), ('Say "hi", then\ngo', "NA"), ("#née", "007"), ("'tis", "1.0")]
CSV = 'text,label\n"Say ""hi"", then\ngo",NA\n#née,007\n\'tis,1.0\n'


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").replace("\t then", ", then").encode("utf-16"),
        CSV.replace(",", ";").replace("; then", ", then").encode(),
        CSV.replace("NA\n", "NA\n\n,\n  \n").encode(),
        f"Tickets of May\n\n{CSV}".encode(),
        gzip.compress(CSV.encode()),
    ],
    ids=["plain", "windows", "utf-16-tabs", "semicolons", "empty-rows", "title", "gzip"],
)
def test_a_csv_file_is_read_as_people_save_it(tmp_path, content):
    (path := tmp_path / "t.csv").write_bytes(content)
    assert read_table(path).rows == ROWS


def test_a_name_is_no_pattern_and_no_sql(tmp_path):
    (tmp_path / "a1'.csv").write_text("other,rows\n")
    (folder := tmp_path / "label=x").mkdir()
    for path in (tmp_path / "a[1]'.csv", folder / "t.csv"):
        path.write_bytes(CSV.encode())
        assert read_table(path).rows == ROWS


def test_json_lines_and_parquet_keep_values_as_they_are_written(tmp_path):
    lines, parquet = tmp_path / "t.jsonl", tmp_path / "t.parquet"
    lines.write_text('{"a": "2024-01-02", "b": 1.0}\n\n{}\n{"b": [7, true], "a": "007"}\n{"b": 1}\n')
    table = read_table(lines)
    assert (table.names, table.rows) == (("a", "b"), [("2024-01-02", "1.0"), ("007", ["7", "true"]), (None, "1")])
    duckdb.connect().sql("SELECT '007' AS a, ['x', 'y'] AS b, 0 AS c").write_parquet(str(parquet))
    table = read_table(parquet)
    assert (table.names, table.rows) == (("a", "b", "c"), [("007", ["x", "y"], "0")])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"text,label\na,b\nc,d,e\n", "line 3 has more fields"),
        ("t.csv", b'text,label\n"a,b\nc,d\n', "a quote is never closed"),
        ("t.csv", b"text,label\nn\xe9e,a\n", "save it as UTF-8"),
        ("t.jsonl", b'{"text": "a"}\n{"text": \n', "cannot read"),
        ("t.jsonl", b'"a"\n"b"\n', "row 1 is no object"),
        ("t.parquet", b"text,label\na,b\n", "cannot read"),
    ],
)
def test_a_damaged_table_is_refused_with_the_cause(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(path)


def test_quotes_can_be_plain_characters(tmp_path):
    (path := tmp_path / "t.tsv").write_text('"a" is b\t0\n"c\t1\n')
    assert read_table(path, quotes=False).rows == [('"a" is b', "0"), ('"c', "1")]
