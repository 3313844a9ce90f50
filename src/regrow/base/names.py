"""Choosing layers, blocks and parameters by name, the same way everywhere."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from regrow.base.errors import InputError


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern names this or something that holds it: `head` and `h*` both match `head.bias`."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def require_matches(patterns: Iterable[str], names: Collection[str], setting: str) -> None:
    """Refuse a pattern that matches no name, since it is nearly always a slip."""
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise InputError(f"{setting}: {pattern!r} matches nothing; {suggest(pattern, names)}")


def suggest(wrong: str, names: Collection[str], most: int = 12) -> str:
    """The end of an error message: the likeliest of `names`, or else a list of them."""
    if close := difflib.get_close_matches(wrong, names, n=1):
        return f"did you mean {close[0]!r}?"
    listed = ", ".join(list(names)[:most]) + (", ..." if len(names) > most else "")
    return f"choose from {listed}" if names else "there is nothing to choose from"
