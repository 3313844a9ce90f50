"""Reading text as a stream of small pieces that are the same however a file is encoded, compressed or wrapped."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

from regrow.base.errors import InputError
from regrow.base.names import suggest

Binary = io.BufferedReader | gzip.GzipFile

_PIECE = 8192
_LONGEST_RECORD = 2**25
_UP_TO_LAST_WORD = re.compile(r".*[^\W_](?=\s)", re.DOTALL)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Piece(NamedTuple):
    """Part of a document, which is a text file or one record of JSON Lines."""

    text: str
    opens_document: bool
    in_record: bool


def find_files(paths: Sequence[Path], setting: str) -> list[Path]:
    """The named files and those under the named folders, each once, in an order that no file system changes."""
    files: list[Path] = []
    seen: set[Path] = set()

    def visit(path: Path) -> None:
        if (real := path.resolve()) in seen:
            return
        seen.add(real)
        if path.is_file():
            files.append(path)
        elif path.is_dir():
            for child in sorted(path.iterdir()):
                if not child.name.startswith(".") and child.name not in _CLUTTER:
                    visit(child)
        else:
            problem = "is neither a file nor a folder" if path.exists() else "does not exist"
            raise InputError(f"{setting}: {path} {problem}; give text files, JSON Lines or folders of them")

    try:
        for path in paths:
            visit(path.expanduser())
    except OSError as error:
        raise InputError(f"{setting}: cannot read {error.filename}: {error.strerror}") from None
    if paths and not files:
        raise InputError(f"{setting}: there are no files in {', '.join(map(str, paths))}")
    return files


def read_pieces(files: Iterable[Path], text_key: str, advance: Callable[[int], object]) -> Iterator[Piece]:
    """The text of `files`, with Unix line ends. `advance` hears how many more bytes of the files have been read."""
    for path in files:
        records = path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES)
        try:
            with opened(path, advance) as (content, report), io.TextIOWrapper(content, _encoding(content)) as stream:
                for document in _records(stream, path, text_key) if records else [_plain_parts(stream, path)]:
                    for index, text in enumerate(_cut(document)):
                        yield Piece(text, index == 0, records)
                        report()
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise InputError(
                f"{path} is not {error.encoding.upper()} text near {near!r}; if it is text, save it as UTF-8, "
                "for example with `iconv -f WINDOWS-1252 -t UTF-8`"
            ) from None


@contextmanager
def opened(path: Path, advance: Callable[[int], object] = int) -> Iterator[tuple[Binary, Callable[[], None]]]:
    """A file's content, unzipped if need be, and a function that tells `advance` how much more of it has been read."""
    told = 0

    def report() -> None:
        nonlocal told
        if (position := raw.tell()) > told:
            advance(position - told)
            told = position

    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(3).startswith(b"\x1f\x8b\x08") else raw, report
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy or download it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _encoding(content: Binary) -> str:
    head = content.read(4096)
    content.seek(0)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero halves of its spaces and Latin letters, which all fall on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 20, 20 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def _records(stream: TextIO, path: Path, text_key: str) -> Iterator[Iterable[str]]:
    """Each record's text, as parts of at most `_PIECE` characters."""
    for number, line in enumerate(iter(partial(stream.readline, _LONGEST_RECORD), ""), start=1):
        text = _record_text(line, text_key, where=f"{path}, line {number}")
        yield (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def _plain_parts(stream: TextIO, path: Path) -> Iterator[str]:
    part = stream.read(_PIECE)
    if part.count("\0") > max(len(part) // 100, 4):  # a stray NUL does not make a file binary
        raise InputError(f"{path} is not text; unpack it if it is an archive, or move it out of the data")
    while part:
        yield part
        part = stream.read(_PIECE)


def _record_text(line: str, text_key: str, where: str) -> str:
    if len(line) == _LONGEST_RECORD:
        raise InputError(f"{where} has over {_LONGEST_RECORD:,} characters; split the record, or save it as plain text")
    if not (line := line.lstrip("\ufeff").strip()):  # files that were joined keep their byte-order marks
        return ""
    example = f'each line must be one object, such as {{"{text_key}": "..."}}'
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON ({getattr(error, 'msg', error)}); {example}") from None
    if not isinstance(record, dict):
        raise InputError(f"{where} is not a JSON object; {example}")
    if text_key not in record:
        raise InputError(f"{where} has no key {text_key!r}, which data.text_key names; {suggest(text_key, record)}")
    if not isinstance(text := record[text_key], str | None):
        raise InputError(f"{where}: {text_key!r} is not a string; set data.text_key to the key that holds the text")
    # JSON can spell half of a surrogate pair, which no encoding holds.
    return (text or "").encode(errors="replace").decode().replace("\r\n", "\n")


def _cut(parts: Iterable[str]) -> Iterator[str]:
    """The same text, cut at the ends of words where there are any: tokenizers do not merge across those."""
    held = ""
    for part in parts:
        held += part
        while len(held) > _PIECE:
            words = _UP_TO_LAST_WORD.match(held, 0, _PIECE)
            end = words.end() if words else _PIECE
            yield held[:end]
            held = held[end:]
    if held:
        yield held
