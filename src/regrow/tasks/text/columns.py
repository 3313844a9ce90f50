"""Finding the texts and the labels among a table's columns."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from regrow.base.errors import InputError
from regrow.base.wording import listed
from regrow.data.formats.tables import LONGEST_TITLE, Table, read_table
from regrow.tasks.text.config import TableSection

_PAIRS = ("sentence1 sentence2", "premise hypothesis", "question1 question2", "text1 text2", "question sentence")
_SINGLES = ("text", "sentence", "review", "comment", "message", "utterance", "tweet", "content", "query")
_USUAL_TEXTS = (*map(str.split, _PAIRS), *([name] for name in _SINGLES))
_USUAL_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target", "score")
_FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
_NAME_THEM = "give data.text_key and data.label_key, as names or as numbers from 1"

log = logging.getLogger("regrow")


class Example(NamedTuple):
    texts: tuple[str, ...]
    label: str | tuple[str, ...]
    """As it was written, or a tuple where the table gives several. Empty if there is none."""
    path: Path
    row: int

    @property
    def place(self) -> str:
        return f"{self.path}, row {self.row} ({self.texts[0][:40]!r})"


def read_examples(
    path: Path, section: TableSection, classes: Collection[str] = (), *, labelled: bool = True
) -> list[Example]:
    """`classes`, if they are known, help to tell that the first row is no header."""
    table = read_table(path, quotes=section.quotes, separator=section.separator)
    names, rows = _names_and_rows(table, section, classes)
    if not rows:
        raise InputError(f"{path} has no rows; give a table of texts and their labels")
    texts = [_column(key, "data.text_key", names, path) for key in section.text_key]
    labels = [_column(key, "data.label_key", names, path) for key in section.label_key] if labelled else []
    texts = texts or _text_columns(names, rows, labels, path)
    if labelled:
        labels = labels or [_label_column(names, texts, path)]
    if len({*texts, *labels}) < len(texts + labels):
        raise InputError(f"data.text_key and data.label_key name a column of {path} twice; name each once")
    examples = []
    for number, row in enumerate(rows, 1):
        if not all(isinstance(row[column], str) for column in texts):
            raise InputError(f"{path}, row {number} has no text in {listed([names[at] for at in texts])}; give it one")
        example = Example(tuple(row[column].strip() for column in texts), "", path, number)
        cells = [(names[column], row[column]) for column in labels]
        examples.append(example._replace(label=_label(cells, section.label_separator, example)) if cells else example)
    if not any(any(example.texts) for example in examples):
        raise InputError(f"every text of {path} is empty; give the right column as data.text_key")
    return examples


def _names_and_rows(
    table: Table, section: TableSection, classes: Collection[str]
) -> tuple[Sequence[str], list[tuple[Any, ...]]]:
    """Columns without a header go by their numbers."""
    rows, path = table.rows, table.path
    if table.names is not None or not rows:
        return table.names or (), rows
    numbers = [str(number) for number in range(1, len(rows[0]) + 1)]
    if section.header is False:
        return numbers, rows
    given = {_plain(key) for key in section.text_key + section.label_key if not key.isdecimal()}
    top = [{*map(_plain, row)} - {""} for row in rows[: LONGEST_TITLE + 1]]  # the header may stand under a title
    named = (at for at, cells in enumerate(top) if (cells >= given if given else all(_has_usual_names(cells))))
    at = next(named, next((at for at, row in enumerate(rows[: len(top)]) if sum(map(bool, row)) > 1), 0))
    first = rows[at]
    rest = [row for row in rows[at + 1 :] if row != first]  # files that were joined repeat the header
    names_text, names_label = _has_usual_names(top[at])
    if section.header or given or (names_text and names_label):
        return first, rest
    is_example = any(  # a column's name would not occur among its values
        cell.strip() in classes or any(row[column] == cell for row in rest) for column, cell in enumerate(first) if cell
    )
    if not is_example and (names_text or names_label):
        return first, rest
    if is_example or len(numbers) == 1:
        log.info("%s seems to have no header, so its first row is an example; see data.header.", path)
        return numbers, rows
    raise InputError(
        f"the first row of {path} ({_shown(first)}) may be a header or an example; "
        "name the columns with data.text_key and data.label_key, or set data.header to true or false"
    )


def _has_usual_names(cells: set[str]) -> tuple[bool, bool]:
    """For the text, and for the label."""
    return any(cells >= {*usual} for usual in _USUAL_TEXTS), bool(cells & {*_USUAL_LABELS})


def _column(key: str, setting: str, names: Sequence[str], path: Path) -> int:
    found = [at for at, name in enumerate(names) if name == key]
    found = found or [at for at, name in enumerate(names) if _plain(name) == _plain(key)]
    if len(found) > 1:
        raise InputError(f"{path} has {len(found)} columns named {key!r}; give {setting} as a number from 1")
    if not found and not (key.isdecimal() and 1 <= int(key) <= len(names)):
        _require_several(names, path)
        raise InputError(f"{setting} is {key!r}, and {path} has only the columns {_shown(names)}; give one of them")
    return found[0] if found else int(key) - 1


def _text_columns(names: Sequence[str], rows: Sequence[tuple[Any, ...]], labels: list[int], path: Path) -> list[int]:
    free = {_plain(name): at for at, name in enumerate(names) if at not in labels and name.strip()}
    usual = [keys for keys in _USUAL_TEXTS if free.keys() >= {*keys}]
    if usual and (len(usual) == 1 or len(usual[0]) == 2 or usual[0] == ["text"]):
        return [_column(key, "data.text_key", names, path) for key in usual[0]]
    others = [at for name, at in free.items() if name not in _USUAL_LABELS]
    if len(others) == 1:
        return others
    if len(names) == len(others) == 2:  # texts are longer than labels, and repeat less
        sizes = [sum(map(len, {str(row[at]) for row in rows})) for at in others]
        if max(sizes) > 2 * min(sizes):
            return [sizes.index(max(sizes))]
    raise InputError(f"cannot tell which column of {path} has the text ({_shown(names)}); {_NAME_THEM}")


def _label_column(names: Sequence[str], texts: list[int], path: Path) -> int:
    _require_several(names, path)
    free = [at for at, name in enumerate(names) if at not in texts and name.strip()]
    named_so = [at for at in free if _plain(names[at]) == "label"]
    for found in (named_so, [at for at in free if _plain(names[at]) in _USUAL_LABELS], free):
        if len(found) == 1:
            return found[0]
    raise InputError(f"cannot tell which column of {path} has the label ({_shown(names)}); give data.label_key")


def _require_several(names: Sequence[str], path: Path) -> None:
    if len(names) == 1:
        raise InputError(
            f"{path} reads as one column, so it has no labels, or its rows differ in their number of fields; give "
            "every row a text and a label, put a text that holds the separator in double quotes, and take out any "
            "footer, or title with more fields than the table"
        )


def _label(cells: list[tuple[str, Any]], separator: str | None, example: Example) -> str | tuple[str, ...]:
    if len(cells) > 1:
        for name, cell in cells:
            if _plain(str(cell)) not in _FLAGS:
                raise InputError(f"{example.place} has {cell!r} under {name!r}; give 0 or 1 in each label's column")
        return tuple(_tidy(name) for name, cell in cells if _FLAGS[_plain(cell)])
    cell = "" if cells[0][1] is None else cells[0][1]
    if isinstance(cell, str):
        if not separator:
            return _tidy(cell)
        cell = cell.split(separator)
    if not (isinstance(cell, list) and all(isinstance(each, str) for each in cell)):
        raise InputError(f"{example.place} has the label {cell!r:.60}; give a name, a number or a list of names")
    return tuple(filter(None, map(_tidy, cell)))


def _tidy(label: str) -> str:
    return normalize("NFC", label.strip())


def _plain(name: str) -> str:
    return _tidy(name.lstrip("\ufeff")).casefold()


def _shown(names: Sequence[str]) -> str:
    return listed([repr(name[:30]) for name in names], 12)
