import pytest
from squad_cases import knowing_model, records, tiny_recipe, write_lines

import regrow

UNANSWERABLE = records(unanswerable=True)[1]
UNLABELLED = {key: UNANSWERABLE[key] for key in ("question", "context")}


@pytest.fixture
def folder(tmp_path):
    """A model whose logits say that `UNANSWERABLE` has no answer."""
    for part in knowing_model():
        part.save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


def declines(model, question):
    return regrow.predict(model, [question])["results"][0]["answer"] == ""


def fine_tune(model, out, *, unanswerable):
    recipe = tiny_recipe(model, write_lines(out.with_suffix(".jsonl"), records(unanswerable)), out=str(out))
    return regrow.train(recipe, {"train.steps": 1, "optimizer.lr": 1e-6})["out"]


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\ndatasets:\n- rajpurkar/squad_v2\n---\n# A model", True),
        ("\ufeff---\r\ndatasets: squad_v2\r\n---\r\n", True),
        ("---\ndatasets: [squad]\n---\nNot trained on squad_v2.", False),
        ("---\ndatasets: [squad, mine]\n---\n", None),
        ("---\ndatasets: [\n---\n", None),
        ("# A model", None),
    ],
)
def test_the_model_card_decides_and_the_questions_only_where_it_does_not(folder, tmp_path, card, expected):
    (folder / "README.md").write_bytes(card.encode())
    assert declines(folder, UNLABELLED) == (expected is True)
    assert declines(folder, UNANSWERABLE) == (expected is not False)
    recipe = tiny_recipe(folder, write_lines(tmp_path / "q.jsonl", [UNANSWERABLE]))
    val = regrow.evaluate(recipe, {"data.path": None})["results"][0]["val"]
    assert val["exact_match"] == (0 if expected is False else 100)


def test_a_model_trained_on_version_2_declines_after_export_and_after_more_training(folder, tmp_path):
    run = fine_tune(folder, tmp_path / "first", unanswerable=True)
    exported = regrow.export(run, tmp_path / "exported", format="hf")
    assert declines(exported, UNLABELLED)
    for name, start in (("from-run", run), ("from-export", exported)):
        assert declines(fine_tune(start, tmp_path / name, unanswerable=False), UNLABELLED)


def test_questions_of_version_2_count_only_once_they_are_trained_on(folder, tmp_path):
    run, questions = fine_tune(folder, tmp_path / "run", unanswerable=False), tmp_path / "q.jsonl"
    recipe = tiny_recipe(run, write_lines(questions, [UNANSWERABLE]), out=str(tmp_path / "more"))
    assert regrow.evaluate(recipe)["results"][0]["val"]["exact_match"] == 0
    recipe["model"]["pretrained"] = str(folder)
    more = regrow.train(recipe, {"train.steps": 2, "optimizer.lr": 1e-6}, from_checkpoint=run)
    assert more["val"]["exact_match"] == 100
    assert declines(more["out"], UNLABELLED)


def test_a_model_trained_on_version_1_answers_whatever_the_questions_are_labelled(folder, tmp_path):
    run = fine_tune(folder, tmp_path / "run", unanswerable=False)
    assert not declines(run, UNANSWERABLE)
    assert not declines(regrow.export(run, tmp_path / "exported", format="hf"), UNANSWERABLE)
    scored = {"data.val_path": str(write_lines(tmp_path / "q.jsonl", [UNANSWERABLE]))}
    for threshold, exact in ((None, 0), (0, 100)):
        found = regrow.evaluate(run, scored | {"data.no_answer_threshold": threshold})
        assert found["results"][0]["val"]["exact_match"] == exact
