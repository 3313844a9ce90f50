"""A sum with one order of additions, however its terms are shared out.

Term `i` is leaf `i` of a fixed binary tree: 0 is added to 1, 2 to 3, those two sums to each other, and so on. Whoever
holds a contiguous range of terms can sum the whole subtrees inside it, and anyone can finish the tree from those.
"""

from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Subtree(NamedTuple, Generic[T]):
    """The sum of `size` terms from `start`, or None if all of them are missing."""

    start: int
    size: int
    value: T | None


class OrderedSum(Generic[T]):
    """Sums terms that arrive in rising order from `start`, holding one value per level of the tree.

    `add(left, right)` may change and return `left`. A term that never arrives, or is None, is skipped.
    """

    def __init__(self, add: Callable[[T, T], T], start: int = 0) -> None:
        self._add = add
        self._next = start
        self.subtrees: list[Subtree[T]] = []

    def push(self, index: int, value: T | None, size: int = 1) -> None:
        """Take term `index`, or the subtree of `size` terms that starts there."""
        if index < self._next:
            raise ValueError(f"term {index} arrived after term {self._next - 1}")
        for missing in range(self._next, index):
            self._merge(Subtree(missing, 1, None))
        self._merge(Subtree(index, size, value))
        self._next = index + size

    def total(self) -> T | None:
        """Finish the tree as if every later term were missing. Call it once: `add` may work in place."""
        total = None
        for subtree in reversed(self.subtrees):
            total = self._add_present(subtree.value, total)
        return total

    def _merge(self, right: Subtree[T]) -> None:
        while self.subtrees and (left := self.subtrees[-1]).size == right.size and left.start % (2 * left.size) == 0:
            self.subtrees.pop()
            right = Subtree(left.start, 2 * left.size, self._add_present(left.value, right.value))
        self.subtrees.append(right)

    def _add_present(self, left: T | None, right: T | None) -> T | None:
        if left is None or right is None:
            return right if left is None else left
        return self._add(left, right)


def finish(subtrees: Iterable[Subtree[T]], add: Callable[[T, T], T]) -> T | None:
    """The whole sum, from the subtrees of all who held a share of it, in order."""
    whole = OrderedSum(add)
    for subtree in subtrees:
        whole.push(subtree.start, subtree.value, subtree.size)
    return whole.total()
