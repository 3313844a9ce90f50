"""CSV, TSV, JSON Lines and Parquet as rows of text, and a Parquet column as a stream. DuckDB reads them all."""

import glob
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from regrow.base.errors import InputError
from regrow.base.extras import library
from regrow.base.names import suggest
from regrow.base.wording import counted
from regrow.data.formats.opening import Tracker, opened_whole
from regrow.data.formats.text import whole_text
from regrow.data.paths import has_suffix, plain_name

JSON_SUFFIXES, PARQUET_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *PARQUET_SUFFIXES)
LONGEST_TITLE = 10
"""The most rows that may stand above the header."""

_SETTINGS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
_ROWS_AT_A_TIME = 64
_CSV = "$file, header=false, all_varchar=true, comment='', sample_size=-1, quote='{}'"
_ONLY_SPACES = re.compile(r"^[ \t]+$", re.MULTILINE)
_SAME_FIELDS = "give every row the same number of fields, and put a field that holds the separator in double quotes"

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Table:
    """A cell is text as it was written, so `007` and `NA` stay. In JSON and Parquet it may be a list, or None."""

    path: Path
    names: tuple[str, ...] | None
    """The columns' names. None for CSV and TSV, whose header, if they have one, is among the rows."""
    rows: list[tuple[Any, ...]]


def read_table(path: Path, *, quotes: bool = True, separator: str | None = None) -> Table:
    """All rows but the empty ones. The suffix tells JSON and Parquet, and any other file is taken for CSV or TSV."""
    duckdb = library("duckdb")
    with TemporaryDirectory() as scratch, duckdb.connect(config=_SETTINGS) as database:
        copy = Path(scratch, "table")  # DuckDB would take the file's own name for a pattern or a URL

        def query(sql: str) -> list[tuple[Any, ...]]:
            try:
                return database.execute(sql, {"file": glob.escape(str(copy))}).fetchall()
            except duckdb.Error as error:
                raise InputError(_unreadable(path, str(error).replace(str(copy), path.name))) from None

        if has_suffix(path, (".xlsx", ".xls", ".ods")):
            raise InputError(f"{path} is a spreadsheet; save its sheet as CSV")
        if has_suffix(path, PARQUET_SUFFIXES):
            with opened_whole(path) as content, copy.open("wb") as file:
                shutil.copyfileobj(content, file)
            return _of_records(path, query("SELECT to_json(each_row) FROM read_parquet($file) AS each_row"))
        copy.write_bytes(_ONLY_SPACES.sub("", whole_text(path)).encode())
        if has_suffix(path, JSON_SUFFIXES):
            return _of_records(path, query("FROM read_json_objects($file, format='auto')"))
        separator = separator or ("\t" if has_suffix(path, (".tsv",)) and b"\t" in copy.read_bytes() else None)
        given = f", delim=chr({ord(separator)})" if separator else ""
        return _of_csv(path, query, _CSV.format('"' * quotes) + given)


def parquet_column(path: Path, name: str, setting: str, track: Tracker | None = None) -> Iterator[Any]:
    """One column's values in the file's order, as a stream. The other columns are not read."""
    duckdb = library("duckdb")
    # DuckDB takes a name for a pattern, and may take a relative one for a URL.
    file = {"file": glob.escape(str(path.absolute()))}
    table = "read_parquet($file, binary_as_string=true, hive_partitioning=false)"
    try:
        with duckdb.connect(config=_SETTINGS | {"enable_external_file_cache": False}) as database:
            database.execute("SET enable_progress_bar = false")
            database.execute("SET disable_parquet_prefetching = true")  # or it holds a row group, which may be the file
            names = [column for column, *_ in database.execute(f"DESCRIBE FROM {table}", file).fetchall()]
            if name not in names:
                raise InputError(f"{path} has no column {name!r}, which {setting} names; {suggest(name, names)}")
            [(rows,)] = database.execute(f"SELECT count(*) FROM {table}", file).fetchall()
            database.execute(f"SELECT #{names.index(name) + 1} FROM {table}", file)
            size, done = path.stat().st_size, 0
            while batch := database.fetchmany(_ROWS_AT_A_TIME):
                yield from (value for (value,) in batch)
                if track:
                    track(size * (done + len(batch)) // rows - size * done // rows)
                done += len(batch)
    except duckdb.Error as error:
        reason = str(error).splitlines()[0]
        hint = "decompress it" if plain_name(path.name) != path.name.lower() else "copy or download it again"
        raise InputError(f"cannot read {path} as Parquet ({reason}); {hint}") from None


def _of_csv(path: Path, query: Callable[[str], list[tuple[Any, ...]]], arguments: str) -> Table:
    [(skipped,)] = query(f"SELECT SkipRows FROM sniff_csv({arguments})")
    rows = [tuple(cell or "" for cell in row) for row in query(f"FROM read_csv({arguments})") if any(row)]
    if skipped > LONGEST_TITLE or (skipped and len(rows) < 2):
        raise InputError(f"{path}, line {skipped + 1} has more fields than the lines before it; {_SAME_FIELDS}")
    if skipped:
        log.info("%s starts with %s that the table does not include.", path, counted(skipped, "line"))
    return Table(path, None, rows)


def _of_records(path: Path, lines: list[tuple[Any, ...]]) -> Table:
    records = [json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None) for (line,) in lines]
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f'{path}, row {number} is no object; write each as {{"text": "...", "label": "..."}}')
    names = tuple({name: None for record in records for name in record})
    rows = (tuple(_as_text(record.get(name)) for name in names) for record in records)
    return Table(path, names, [row for row in rows if any(row)])


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    return json.dumps(value) if isinstance(value, bool) else value


def _unreadable(path: Path, error: str) -> str:
    if has_suffix(path, JSON_SUFFIXES + PARQUET_SUFFIXES):
        return f"cannot read {path} ({error.splitlines()[0]}); mend it, or give it the suffix of its format"
    return (
        f"{path} is no table: its rows differ in their number of fields, or a quote is never closed; {_SAME_FIELDS}. "
        "If quotes are plain characters in this file, set data.quotes to false"
    )
