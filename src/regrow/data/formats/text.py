"""From a file's bytes to its text, with Unix line ends."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from regrow.base.errors import InputError
from regrow.data.formats.opening import Binary, opened_whole

_PART = 8192
_LONGEST_LINE = 2**25
_NOT_IN_TEXT = re.compile(r"[\x00-\x06]")
_HOW_TO_CONVERT = "if it is text, save it as UTF-8, for example with `iconv -f WINDOWS-1252 -t UTF-8`"


@contextmanager
def decoded(content: Binary, name: Path | str) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32 as text. It never seeks, so a pipe will do."""
    try:
        with io.TextIOWrapper(content, json.detect_encoding(content.peek(4)[:4])) as stream:
            yield stream
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InputError(f"{name} is not {error.encoding.upper()} text near {near!r}; {_HOW_TO_CONVERT}") from None


def parts_of(stream: TextIO, name: Path | str) -> Iterator[str]:
    """The text in small parts, however long its lines are."""
    part = stream.read(_PART)
    _require_text(part, name)
    while part:
        yield part
        part = stream.read(_PART)


def lines_of(stream: TextIO, name: Path | str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, without its end, and its number."""
    for number, line in enumerate(iter(partial(stream.readline, _LONGEST_LINE + 1), ""), start=1):
        if len(line := line.removesuffix("\n")) > _LONGEST_LINE:
            raise InputError(f"{name}, line {number} has over {_LONGEST_LINE:,} characters; split it")
        if number == 1:
            _require_text(line[:_PART], name)
        if (line := line.lstrip("\ufeff")).strip():  # files that were joined keep their byte-order marks
            yield number, line


def whole_text(path: Path) -> str:
    with opened_whole(path) as content, decoded(content, path) as stream:
        return "".join(parts_of(stream, path))


def encodable(text: str) -> str:
    """The text with `?` for each half of a surrogate pair, which JSON and a shell can spell but no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _require_text(start: str, name: Path | str) -> None:
    """An archive can be valid UTF-8 too, but is then full of control characters. A stray one is harmless."""
    if len(_NOT_IN_TEXT.findall(start)) > max(len(start) // 100, 2):
        raise InputError(f"{name} is not text: it starts with {start[:12]!r}. Unpack an archive; {_HOW_TO_CONVERT}")
