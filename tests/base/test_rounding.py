import math
from fractions import Fraction

from regrow.base.rounding import ceil


def test_worked_values():
    assert [ceil(0.07 * 100), ceil(0.55 * 100), ceil(0.01 * 784 * 320), ceil(0.0), ceil(1e-9)] == [7, 55, 2509, 0, 1]


def test_it_is_the_ceiling_of_the_product_on_paper():
    for count in (1, 7, 100, 300, 1000, 784 * 300, 10**9, 10**9 + 1, 2**32):
        for thousandths in range(1001):
            assert ceil(thousandths / 1000 * count) == math.ceil(Fraction(thousandths, 1000) * count)
