"""Reading text as a stream of small pieces that are the same however a file is compressed or wrapped."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.data.formats.opening import Tracker, opened
from regrow.data.formats.text import decoded, encodable, lines_of, parts_of
from regrow.data.paths import has_suffix, is_clutter

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_PIECE = 8192
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive; unpack it",
    b"\xfd7zXZ\x00": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2; unpack it, or use gzip" for level in range(1, 10)},
    b"PAR1\x15": "a Parquet table; save it as JSON Lines",
    b"%PDF-": "a PDF; save its text as a .txt file",
}
_UP_TO_LAST_WORD = re.compile(r".*[^\W_](?=\s)", re.DOTALL)
_UNFINISHED_WORD = re.compile(r"\s*(?<!\S)\S{0,32}\Z")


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
                if not is_clutter(child.name):
                    visit(child)
        else:
            problem = "is neither a file nor a folder" if path.exists() else "does not exist"
            raise InputError(f"{setting}: {path} {problem}; give text files, JSON Lines or folders of them")

    try:
        for path in paths:
            visit(path)
    except OSError as error:
        raise InputError(f"{setting}: cannot read {error.filename}: {error.strerror}") from None
    if paths and not files:
        raise InputError(f"{setting}: there are no files in {', '.join(map(str, paths))}")
    return files


def read_pieces(files: Iterable[Path], text_key: str, track: Tracker | None = None) -> Iterator[Piece]:
    """The text of `files`, with Unix line ends."""
    for path in files:
        records = has_suffix(path, JSON_SUFFIXES)
        with opened(path, track) as content, decoded(content, path) as stream:
            _refuse_other_formats(content.peek(16), path)
            for document in _records(stream, path, text_key) if records else [parts_of(stream, path)]:
                for index, text in enumerate(_cut(document)):
                    yield Piece(text, index == 0, records)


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


def _records(stream: TextIO, path: Path, text_key: str) -> Iterator[Iterable[str]]:
    """Each record's text, as parts of at most `_PIECE` characters."""
    for number, line in lines_of(stream, path):
        text = _record_text(line.strip(), text_key, where=f"{path}, line {number}")
        yield (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def _record_text(line: str, text_key: str, where: str) -> str:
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
    return encodable(text or "").replace("\r\n", "\n")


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
