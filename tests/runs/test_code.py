"""Which edits change the digests of a user's code. Each source runs as a notebook's cell does, without a file."""

import pytest

from regrow.runs.code import changed_code, code_digests


def digests(source):
    scope = {"__name__": "__main__"}
    exec(f"import argparse, functools\n{source}", scope)
    return code_digests([scope["make"]])


@pytest.mark.parametrize(
    ("source", "before", "after", "named"),
    [
        ("def make(c): return f(%s=2)", "stride", "dilation", "make"),
        ("def make(c):\n if c:\n  f()\n%s g()", " ", "", "make"),
        ("HP = {}\nHP.update(rate=%s)\ndef make(c): return f(**HP)", 1, 2, "the value of HP"),
        ("HP = {'rates': [1, %s]}\ndef make(c): return HP['rates']", 1, 2, "the value of HP"),
        ("args = argparse.Namespace(width=%s)\ndef make(c): return args.width", 1, 2, "the value of args"),
        ("class HP: weights = [1, %s]\ndef make(c): return HP.weights", 1, 2, "the value of HP.weights"),
        (
            "def base(c, hp): ...\nmake = functools.partial(base, hp={'s': %s})",
            1,
            2,
            "the value of the arguments of base",
        ),
        ("def outer(rate): return lambda c: rate\nmake = outer(%s)", 1, 2, "the value of rate"),
        ("def make(c, rate=%s): return rate", 1, 2, "the value of rate"),
    ],
)
def test_an_edit_or_another_setting_is_named(source, before, after, named):
    assert changed_code(digests(source % before), digests(source % after)) == [named]


@pytest.mark.parametrize(
    ("source", "before", "after"),
    [
        ("def make(c):%s\n if c: return f(1,%s 2)", ("", ""), ("\n 'A docstring.'\n # A comment.", "\n")),
        ("HP = {'width': 8, 'log_every': %s}\ndef make(c): return HP['width']", 1, 2),
        ("args = argparse.Namespace(width=8, replicas=%s)\ndef make(c): return args.width", 1, 2),
        ("CACHE = %s\ndef make(c): CACHE[c] = 1", "{}", "{1: 1}"),
        ("SEEN = %s\ndef make(c): SEEN.append(1)", "[]", "[1]"),
        ("CALLS = %s\ndef make(c):\n global CALLS\n CALLS += 1", 0, 1),
        ("class Net:\n made = %s\n def __init__(self): Net.made += 1\nmake = Net", 0, 1),
        ("DATA = %r\ndef make(c): return DATA", "here/images", "/there/images"),
    ],
)
def test_layout_unread_settings_caches_counters_and_the_place_of_data_do_not_count(
    source, before, after, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here/images").mkdir(parents=True)
    assert changed_code(digests(source % before), digests(source % after)) == []


def test_a_long_chain_of_objects_is_no_trouble():
    source = "class Node:\n def __init__(self, after): self.after = after\nFIRST = None\n"
    assert "Node" in digests(f"{source}for _ in range(5000): FIRST = Node(FIRST)\ndef make(c): return FIRST")
