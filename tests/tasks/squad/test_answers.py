import pytest

from regrow.tasks.squad.answers import exact_match_and_f1


@pytest.mark.parametrize("version_2", [False, True])
@pytest.mark.parametrize(
    ("prediction", "golds", "expected"),
    [
        ("The  Eiffel Tower!", ["eiffel tower"], (1, 1)),
        ("the theatre", ["atre"], (0, 0)),
        ("north-west", ["northwest"], (1, 1)),
        ("café", ["cafe"], (0, 0)),
        ("red red blue", ["red blue blue green"], (0, 4 / 7)),
        ("tower eiffel", ["eiffel tower"], (0, 1)),
        ("in Paris", ["Rome", "Paris", "in Paris, France"], (0, 0.8)),
        ("", ["Paris"], (0, 0)),
    ],
)
def test_worked_values(prediction, golds, expected, version_2):
    assert exact_match_and_f1(prediction, golds, version_2=version_2) == pytest.approx(expected)


def test_only_silence_answers_an_unanswerable_question():
    assert exact_match_and_f1("", [], version_2=True) == (1, 1)
    assert exact_match_and_f1("Paris", [], version_2=True) == (0, 0)


def test_the_versions_differ_over_a_gold_answer_without_words():
    assert exact_match_and_f1("the", [".", "Paris"], version_2=False) == (1, 0)
    assert exact_match_and_f1("the", [".", "Paris"], version_2=True) == (0, 0)
