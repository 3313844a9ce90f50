"""Sharing one density out among layers."""

import math
from collections.abc import Mapping, Sequence

from regrow.base.errors import InputError
from regrow.base.names import suggest

_DISTRIBUTIONS = ("uniform", "erk")


def require_distribution(distribution: str) -> None:
    if distribution not in _DISTRIBUTIONS:
        raise InputError(f"distribution is {distribution!r}; {suggest(str(distribution).lower(), _DISTRIBUTIONS)}")


def share_density(shapes: Mapping[str, Sequence[int]], density: float, distribution: str) -> dict[str, float]:
    """A density for each of these weights, such that together they keep `density` of their entries.

    Under `erk` a weight keeps entries in proportion to the sum of its dimensions. One that would keep more than it has
    is dense, and the others share what is left.
    """
    if distribution == "uniform" or density == 1:
        return dict.fromkeys(shapes, density)
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    budget = density * sum(sizes.values())
    sparse = {name: sum(shape) for name, shape in shapes.items()}
    while sparse:
        rate = budget / sum(sparse.values())
        full = [name for name, share in sparse.items() if rate * share >= sizes[name]]
        if not full:
            break
        for name in full:
            budget -= sizes[name]
            del sparse[name]
    return {name: rate * sparse[name] / sizes[name] if name in sparse else 1.0 for name in shapes}
