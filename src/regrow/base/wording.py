"""Counts and lists, as messages give them."""

from collections.abc import Sequence


def counted(count: int, noun: str, ending: str = "s") -> str:
    """Such as `1 stage` or `2,000 steps`."""
    return f"{count:,} {noun}{ending * (count != 1)}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """The first few, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
