import csv
import json
import math

from regrow.base.wording import as_csv, as_table
from regrow.cli.output import as_json, score_rows

FIRST = {"checkpoint": "[red]a[/red]", "step": 5, "val": {"count": 10000, "accuracy": 0.88125}}
SECOND = {"checkpoint": '=SUM(1,"2")', "step": 100, "val": {"count": 7, "loss": -1 / 3}}
RESULTS = {"results": [FIRST, SECOND], "damaged": [], "best": FIRST}


def test_a_table_aligns_its_columns_and_leaves_markup_as_text():
    assert as_table(score_rows(RESULTS)).splitlines() == [
        "checkpoint    step  count  accuracy      loss  note",
        "[red]a[/red]     5  10000   0.88125            best",
        '=SUM(1,"2")    100      7            -0.33333',
    ]


def test_a_terminals_escape_codes_are_spelled_out():
    assert as_table([["\x1b[2Jé\r\udcff"]]) == "\\x1b[2Jé\\r\\udcff"


def test_csv_keeps_every_digit_and_lets_no_text_be_a_formula():
    assert list(csv.reader(as_csv(score_rows(RESULTS)).splitlines())) == [
        ["checkpoint", "step", "count", "accuracy", "loss", "note"],
        ["[red]a[/red]", "5", "10000", "0.88125", "", "best"],
        ['\'=SUM(1,"2")', "100", "7", "", "-0.3333333333333333", ""],
    ]


def test_json_has_null_for_numbers_that_are_not_finite():
    assert json.loads(as_json({"a": [math.nan, 1.5], "b": math.inf})) == {"a": [None, 1.5], "b": None}
