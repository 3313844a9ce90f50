"""Ceilings of products that are whole numbers on paper."""

import math


def ceil(value: float) -> int:
    """The ceiling, forgiving the error of a float product: 0.07 x 100 is 7, although in floats it is a little more."""
    nearest = round(value)
    return nearest if math.isclose(value, nearest, rel_tol=1e-14) else math.ceil(value)
