"""Names come from users and their files. Here they are written so that no terminal or spreadsheet obeys one."""

import csv
import io
import unicodedata
from collections.abc import Sequence
from typing import Any

Rows = Sequence[Sequence[Any]]


def printable(text: str) -> str:
    """The text with its control characters spelled out, but for line ends and tabs, so that a terminal obeys none."""
    text = text.replace("\r\n", "\n")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t" else c for c in text)


def as_csv(rows: Rows) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    return out.getvalue().removesuffix("\n")


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
