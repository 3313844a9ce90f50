import math
import os
import re
from itertools import product
from pathlib import Path

import pytest
import torch
from squad_cases import records, tiny_model

from regrow.base.errors import InputError
from regrow.tasks.squad.answers import Decoder
from regrow.tasks.squad.config import QuestionsSection
from regrow.tasks.squad.questions import Gold, Question, read_questions
from regrow.tasks.squad.windows import Cutter, with_whole_answer

CONTEXT = records()[-1]["context"] + "\r\nAnn lives in  Oslo."


def cutter_for(family="bert", **settings):
    model, tokenizer = tiny_model(family)
    return Cutter(tokenizer, model, QuestionsSection(**settings)), tokenizer


def labelled_spans(windows):
    return {window.characters(*window.label()) for window in with_whole_answer(windows) if window.label() != (0, 0)}


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_windows_are_those_of_the_tokenizers_own_overflow(family):
    cutter, tokenizer = cutter_for(family, stride=4, question_length=8)
    contexts = [CONTEXT[:end] for end in range(3, len(CONTEXT), 3)]
    for context, windows in zip(contexts, cutter.cut([Question("", "Ann?", each) for each in contexts]), strict=True):
        overflow = {"truncation": "only_second", "max_length": 30, "stride": 4, "return_overflowing_tokens": True}
        theirs, ours = tokenizer("Ann?", context, padding="longest", **overflow), cutter.inputs(windows)
        assert {key: rows.tolist() for key, rows in ours.items()} == {key: theirs[key] for key in ours}
        assert ("token_type_ids" in ours) == (family == "bert")
        assert {token for window in windows for token in window.part} == set(range(len(windows[0].context.ids)))


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("stride", [0, 3])
def test_labels_decode_to_the_annotated_span_wherever_it_lies(family, stride):
    """Each run of one or two words is the answer once: repeated ones, accented ones, and those at a window's edge."""
    words = list(re.finditer(r"\w+", CONTEXT))
    spans = [(first.start(), last.end()) for more in (0, 1) for first, last in zip(words, words[more:], strict=False)]
    questions = [Question("", "Ann?", CONTEXT, (Gold(CONTEXT[start:end], start),)) for start, end in spans]
    assert [labelled_spans(windows) for windows in cutter_for(family, stride=stride)[0].cut(questions)] == [
        {span} for span in spans
    ]


@pytest.mark.skipif("REGROW_TEST_DATA" not in os.environ, reason="needs REGROW_TEST_DATA")
def test_labels_cover_the_annotated_spans_of_real_questions():
    model, tokenizer = tiny_model()
    model.config.max_position_embeddings = 384
    questions = read_questions([Path(os.environ["REGROW_TEST_DATA"], "squad", "xquad.en.json")])
    for question, windows in zip(questions, Cutter(tokenizer, model, QuestionsSection()).cut(questions), strict=True):
        [(start, end)], [gold] = labelled_spans(windows), question.answers
        assert start <= gold.start < gold.start + len(gold.text) <= end


def test_a_long_question_is_cut_short():
    cutter, tokenizer = cutter_for(question_length=2)
    [windows] = cutter.cut([Question("", "Where does Ann live? " * 20, "Oslo")])
    assert tokenizer.decode(cutter.inputs(windows)["input_ids"][0]) == "[CLS] where does [SEP] oslo [SEP]"


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [("bert", {"length": 31}, "only 30"), ("roberta", {"length": 31}, "only 30"), ("bert", {"stride": 22}, "no room")],
)
def test_windows_that_cannot_work_are_refused(family, settings, message):
    with pytest.raises(InputError, match=message):
        cutter_for(family, **settings)


@pytest.mark.parametrize("longest", [1, 4, 100])
def test_the_answer_is_the_best_of_all_spans_within_a_context(longest):
    cutter, tokenizer = cutter_for()
    [windows] = cutter.cut([Question("", "Ann?", CONTEXT)])
    overflow = {"truncation": "only_second", "max_length": 30, "stride": 10, "return_overflowing_tokens": True}
    rows = tokenizer("Ann?", CONTEXT, return_offsets_mapping=True, **overflow)
    for seed in range(8):
        starts, ends = torch.randn(2, len(windows), 30, generator=torch.Generator().manual_seed(seed)).tolist()
        best, start, end = max(
            (starts[row][first] + ends[row][last], offsets[first][0], offsets[last][1])
            for row, offsets in enumerate(rows["offset_mapping"])
            for first, last in product([at for at, text in enumerate(rows.sequence_ids(row)) if text == 1], repeat=2)
            if 0 <= last - first < longest
        )
        score = best - min(start[0] + end[0] for start, end in zip(starts, ends, strict=True))
        logits = torch.tensor(starts), torch.tensor(ends)
        found = Decoder(longest).answer(windows, *logits)
        assert found == (CONTEXT[start:end], start, end, pytest.approx(score, abs=1e-5))
        assert Decoder(longest, threshold=0.01 - score).answer(windows, *logits) == found
        assert Decoder(longest, threshold=-0.01 - score).answer(windows, *logits) == ("", None, None, found.score)


def test_an_empty_context_has_no_answer_and_a_broken_model_still_gives_a_span():
    empty, full = cutter_for()[0].cut([Question("", "?", " "), Question("", "?", "Oslo")])
    assert Decoder(30).answer(empty, *torch.zeros(2, 1, 4)).text == ""
    assert Decoder(30).answer(full, *torch.full((2, 1, 5), math.nan)).text == "Oslo"
