"""Reading text as a stream of small pieces that are the same however a file is compressed or wrapped."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.data.formats.opening import Tracker, opened
from regrow.data.formats.tables import JSON_SUFFIXES, PARQUET_SUFFIXES, parquet_column
from regrow.data.formats.text import decoded, encodable, lines_of, parts_of
from regrow.data.paths import has_suffix, is_clutter

_PIECE = 8192
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive; unpack it",
    b"\xfd7zXZ\x00": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; add .zst to its name",
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2; unpack it, or use gzip" for level in range(1, 10)},
    b"PAR1\x15": "a Parquet table; give it the suffix .parquet",
    b"%PDF-": "a PDF; save its text as a .txt file",
}
_UP_TO_LAST_WORD = re.compile(r".*[^\W_](?=\s)", re.DOTALL)
_UNFINISHED_WORD = re.compile(r"\s*(?<!\S)\S{0,32}\Z")


class Piece(NamedTuple):
    """Part of a document, which is a text file or one record of JSON Lines or Parquet."""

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
                if not is_clutter(child.name):
                    visit(child)
        else:
            problem = "is neither a file nor a folder" if path.exists() else "does not exist"
            raise InputError(f"{setting}: {path} {problem}; give text files, JSON Lines, Parquet or folders of them")

    try:
        for path in paths:
            visit(path)
    except OSError as error:
        raise InputError(f"{setting}: cannot read {error.filename}: {error.strerror}") from None
    if paths and not files:
        raise InputError(f"{setting}: there are no files in {', '.join(map(str, paths))}")
    return files


def holds_records(path: Path) -> bool:
    """Whether a file has a document in each record. Any other file is one document."""
    return has_suffix(path, JSON_SUFFIXES + PARQUET_SUFFIXES)


def read_pieces(files: Iterable[Path], text_key: str, track: Tracker | None = None) -> Iterator[Piece]:
    """The text of `files`, with Unix line ends."""
    for path in files:
        if has_suffix(path, PARQUET_SUFFIXES):
            for number, value in enumerate(parquet_column(path, text_key, "data.text_key", track), start=1):
                yield from _record_pieces(value, text_key, f"{path}, row {number}")
            continue
        with opened(path, track) as content, decoded(content, path) as stream:
            _refuse_other_formats(content.peek(16), path)
            if has_suffix(path, JSON_SUFFIXES):
                for number, line in lines_of(stream, path):
                    where = f"{path}, line {number}"
                    yield from _record_pieces(_value(line.strip(), text_key, where), text_key, where)
            else:
                yield from _pieces(parts_of(stream, path), in_record=False)


def characters_in(text: str) -> int:
    """White space does not count, so the layout of a text does not move a place in it."""
    return sum(map(len, text.split()))


def before(pieces: Iterable[Piece], place: int) -> Iterator[Piece]:
    """The text before the word that holds the character at `place`, as `characters_in` counts them."""
    for piece in pieces:
        if place < (size := characters_in(piece.text)):
            if head := piece.text[: _word_start(piece.text, place)]:
                yield piece._replace(text=head)
            return
        place -= size
        yield piece


def after(pieces: Iterator[Piece], place: int) -> Iterator[Piece]:
    """The text that `before` leaves. It opens a document."""
    for piece in pieces:
        if place < (size := characters_in(piece.text)):
            yield piece._replace(text=piece.text[_word_start(piece.text, place) :], opens_document=True)
            yield from pieces
        place -= size


def _word_start(text: str, place: int) -> int:
    """Where the space before the word at `place` starts. A long word, as in Chinese, is cut at `place` itself."""
    index = [found.start() for found in re.finditer(r"\S", text)][place]
    word = _UNFINISHED_WORD.search(text, 0, index)
    return word.start() if word else index


def _refuse_other_formats(head: bytes, path: Path) -> None:
    if other := next((what for start, what in _OTHER_FORMATS.items() if head.startswith(start)), None):
        raise InputError(f"{path} is not text but {other}")


def _value(line: str, text_key: str, where: str) -> Any:
    example = f'each line must be one object, such as {{"{text_key}": "..."}}'
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON ({getattr(error, 'msg', error)}); {example}") from None
    if not isinstance(record, dict):
        raise InputError(f"{where} is not a JSON object; {example}")
    if text_key not in record:
        raise InputError(f"{where} has no key {text_key!r}, which data.text_key names; {suggest(text_key, record)}")
    return record[text_key]


def _record_pieces(value: Any, text_key: str, where: str) -> Iterator[Piece]:
    """A null or empty text has no pieces, and so opens no document."""
    if not isinstance(value, str | None):
        raise InputError(f"{where}: {text_key!r} is not a string; set data.text_key to the key that holds the text")
    text = encodable(value or "").replace("\r\n", "\n")
    return _pieces((text[start : start + _PIECE] for start in range(0, len(text), _PIECE)), in_record=True)


def _pieces(parts: Iterable[str], *, in_record: bool) -> Iterator[Piece]:
    return (Piece(text, index == 0, in_record) for index, text in enumerate(_cut(parts)))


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
