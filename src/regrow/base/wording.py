"""Counts and lists, as messages give them."""

import csv
import io
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any


def counted(count: int, noun: str, ending: str = "s") -> str:
    """Such as `1 stage` or `2,000 steps`."""
    return f"{count:,} {noun}{ending * (count != 1)}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """The first few, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


Rows = Sequence[Sequence[Any]]


def printable(text: str) -> str:
    """The text with its control characters spelled out, but for line ends and tabs, so that a terminal obeys none."""
    text = text.replace("\r\n", "\n")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t" else c for c in text)


def as_table(rows: Rows, right: Collection[int] = ()) -> str:
    """Aligned columns: those that hold numbers or are named in `right` to the right, the others to the left."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        texts = [f"{cell:.5g}" if isinstance(cell, float) else printable(str(cell)) for cell in column]
        pad = str.rjust if index in right or any(isinstance(cell, int | float) for cell in column) else str.ljust
        columns.append([pad(text, max(map(len, texts))) for text in texts])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def as_csv(rows: Rows) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    return out.getvalue().removesuffix("\n")


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
