"""From a file's bytes to its text, however it is encoded, and with Unix line ends."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from regrow.base.errors import InputError
from regrow.tasks.opening import Binary, opened_whole

_PART = 8192
_LONGEST_LINE = 2**25
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive; unpack it",
    b"\xfd7zXZ\x00": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2; unpack it, or use gzip" for level in range(1, 10)},
    b"PAR1\x15": "a Parquet table; save it as JSON Lines",
    b"%PDF-": "a PDF; save its text as a .txt file",
}


@contextmanager
def decoded(content: Binary, name: Path | str) -> Iterator[TextIO]:
    """The content as text. It never seeks, so a pipe will do."""
    head = content.peek(4096)[:4096]
    if other := next((what for start, what in _OTHER_FORMATS.items() if head.startswith(start)), None):
        raise InputError(f"{name} is not text but {other}")
    try:
        with io.TextIOWrapper(content, _encoding(head)) as stream:
            yield stream
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InputError(
            f"{name} is not {error.encoding.upper()} text near {near!r}; if it is text, save it as UTF-8, "
            "for example with `iconv -f WINDOWS-1252 -t UTF-8`"
        ) from None


def parts_of(stream: TextIO, name: Path | str) -> Iterator[str]:
    """The text in small parts, however long its lines are."""
    part = stream.read(_PART)
    if part.count("\0") > max(len(part) // 100, 4):  # a stray NUL does not make a file binary
        raise InputError(f"{name} is not text; unpack it if it is an archive, or move it out of the data")
    while part:
        yield part
        part = stream.read(_PART)


def lines_of(stream: TextIO, name: Path | str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, without its end, and its number."""
    for number, line in enumerate(iter(partial(stream.readline, _LONGEST_LINE + 1), ""), start=1):
        if len(line := line.removesuffix("\n")) > _LONGEST_LINE:
            raise InputError(f"{name}, line {number} has over {_LONGEST_LINE:,} characters; split it")
        if (line := line.lstrip("\ufeff")).strip():  # files that were joined keep their byte-order marks
            yield number, line


def whole_text(path: Path) -> str:
    with opened_whole(path) as content, decoded(content, path) as stream:
        return "".join(parts_of(stream, path))


def encodable(text: str) -> str:
    """The text with `?` for each half of a surrogate pair, which JSON and a shell can spell but no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero halves of its spaces and Latin letters, which all fall on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 20, 20 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
