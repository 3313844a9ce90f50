from itertools import combinations_with_replacement, pairwise, product

import pytest

from regrow.base.ordered_sum import OrderedSum, finish


def bracket(left, right):
    """An addition whose result spells out the order of all the additions."""
    return f"({left}+{right})"


def tree(terms, start=0, size=16):
    if size == 1:
        return terms[start] if start < len(terms) else None
    left, right = tree(terms, start, size // 2), tree(terms, start + size // 2, size // 2)
    return bracket(left, right) if left and right else left or right


def shared_sum(terms, cuts, *, push_missing=False):
    subtrees = []
    for start, stop in pairwise([0, *cuts, len(terms)]):
        share = OrderedSum(bracket, start)
        for index in range(start, stop):
            if terms[index] or push_missing:
                share.push(index, terms[index])
        subtrees += share.subtrees
    return finish(subtrees, bracket)


def test_seven_terms_are_added_in_pairs():
    total = OrderedSum(bracket)
    for index, term in enumerate("abcdefg"):
        total.push(index, term)
    assert total.total() == "(((a+b)+(c+d))+((e+f)+g))"


@pytest.mark.parametrize("count", range(1, 14))
def test_every_way_of_sharing_gives_the_same_tree(count):
    terms = [str(index) for index in range(count)]
    for chosen in product([False, True], repeat=count - 1):
        assert shared_sum(terms, [index + 1 for index, cut in enumerate(chosen) if cut]) == tree(terms)


@pytest.mark.parametrize("push_missing", [False, True])
def test_missing_terms_and_empty_shares_are_skipped_without_moving_the_rest(push_missing):
    for present in product([False, True], repeat=7):
        terms = [str(index) if here else None for index, here in enumerate(present)]
        for cuts in combinations_with_replacement(range(8), 2):
            assert shared_sum(terms, cuts, push_missing=push_missing) == tree(terms)


def test_it_holds_one_value_for_each_level():
    total = OrderedSum(bracket)
    for index in range(100):
        total.push(index, "x")
        assert len(total.subtrees) == (index + 1).bit_count()


def test_a_term_out_of_order_is_refused():
    total = OrderedSum(bracket)
    total.push(3, "d")
    with pytest.raises(ValueError, match="term 3 arrived after term 3"):
        total.push(3, "d")
