import pytest

from regrow.base.errors import InputError
from regrow.base.names import matches, matches_any, require_matches, suggest


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("head", "head", True),
        ("head.bias", "head", True),
        ("head.bias", "h*", True),
        ("blocks.3.ffn.up.weight", "blocks.*.ffn", True),
        ("blocks.3.ffn", "blocks.[0-2]", False),
        ("blocks.10.weight", "blocks.1", False),
        ("header.bias", "head", False),
        ("body.head", "head", False),
        ("Head", "head", False),
    ],
)
def test_a_pattern_names_a_thing_or_what_holds_it(name, pattern, expected):
    assert matches(name, pattern) is expected
    assert matches_any(name, ["nothing", pattern]) is expected


def test_a_pattern_that_matches_nothing_is_refused_with_the_likely_name():
    require_matches(["head", "b*"], ["body", "head"], "sparsity.exclude")
    with pytest.raises(InputError, match=r"sparsity\.exclude: 'haed' matches nothing; did you mean 'head'\?"):
        require_matches(["body", "haed"], ["body", "head"], "sparsity.exclude")


def test_without_a_likely_name_some_are_listed():
    assert suggest("zzz", ["a", "b"]) == "choose from a, b"
    assert suggest("zzz", ["a", "b", "c"], most=2) == "choose from a, b, ..."
    assert suggest("zzz", []) == "there is nothing to choose from"
