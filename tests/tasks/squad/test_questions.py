import gzip
import json
import re
import tracemalloc

import pytest
from squad_cases import official, records

from regrow.base.errors import InputError
from regrow.data.formats import opening
from regrow.tasks.squad.questions import Gold, Question, read_questions

RECORDS = records(unanswerable=True)
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
FORMS = {
    "official": json.dumps(official(RECORDS), indent=2).encode(),
    "lines": LINES.encode(),
    "list": json.dumps(RECORDS).encode(),
    "flat under data": json.dumps({"data": RECORDS}).encode(),
    "BOM, CRLF and empty lines": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "joined files": LINES.replace("\n", "\n\ufeff").encode(),
    "UTF-16": LINES.encode("utf-16"),
    "UTF-16 without a mark": LINES.encode("utf-16-be"),
    "gzip": gzip.compress(LINES.encode()),
}


def read(tmp_path, content):
    (tmp_path / "q.json").write_bytes(content)
    return read_questions([tmp_path / "q.json"])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_questions(tmp_path, form):
    found = [(each.id, each.text, each.context, each.answers) for each in read(tmp_path, FORMS[form])]
    assert found == [
        (each["id"], each["question"], each["context"], tuple(zip(*each["answers"].values(), strict=True)))
        for each in RECORDS
    ]


@pytest.mark.parametrize(
    ("more", "answers"),
    [
        ({}, None),
        ({"answers": []}, ()),
        ({"answers": [{"text": "", "answer_start": -1}]}, ()),
        ({"answers": ["b"], "is_impossible": True}, ()),
        ({"answers": ["b"]}, (("b", None),)),
        ({"answers": {"text": "b", "answer_start": "2"}}, (("b", 2),)),
        ({"answers": ["\ud83c"]}, (("?", None),)),
    ],
)
def test_answers_may_be_written_in_several_ways(tmp_path, more, answers):
    [found] = read(tmp_path, json.dumps({"question": "?", "context": "a b"} | more).encode())
    assert found.answers == answers


@pytest.mark.parametrize(
    ("gold", "span"),
    [
        (Gold("cat", 10), (10, 13)),
        (Gold(" cat ", 9), (10, 13)),
        (Gold("cat", 12), (10, 13)),
        (Gold("cat", None), (2, 5)),
        (Gold("dog", 2), None),
    ],
)
def test_the_occurrence_nearest_to_the_annotation_is_meant(gold, span):
    assert Question("", "?", "a cat, no cat or a cat", (gold,)).span() == span


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "q.json holds no question"),
        (b'{"data": []}', "q.json holds no question"),
        (b'{"question": "?", "context": ""}\n\n{"question": ', "q.json, line 3 is not JSON"),
        (b'{"question": "?", "context": ""}\n{"question": "?"}', "q.json, line 2 has no 'context'"),
        (b'{"id": 7, "context": ""}', "line 1, question '7' has no 'question'"),
        (b'{"question": "?", "context": "", "answers": [{"text": 3}]}', "has the answer {'text': 3}"),
        (b'{"question": "?", "context": "", "answers": {"text": "a", "answer_start": 1.5}}', "has the answer"),
        (b"[1]", "has 1 where an object belongs"),
        (b"1" * 5000, "q.json, line 1"),
        (b"[" * 100_000, "nested too deeply"),
        ('{"question": "Zoë?"}'.encode("cp1252"), "q.json is not UTF-8 text"),
        (gzip.compress(LINES.encode())[:-20], "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, content)


def test_a_question_in_a_pretty_printed_file_is_placed_on_its_own_line(tmp_path):
    text = json.dumps(official([each | {"question": 'Is "}" or \\{ a brace?\\'} for each in RECORDS]), indent=2)
    lines = [number for number, line in enumerate(text.splitlines()) if '"id"' in line]  # that of the brace before it
    found = [each.place.partition("q.json, ")[2] for each in read(tmp_path, text.encode())]
    assert found == [f"line {line}, question {each['id']!r}" for line, each in zip(lines, RECORDS, strict=True)]
    with pytest.raises(InputError, match=f"line {lines[-1]}, question 'Flo-6' has no 'question'"):
        read(tmp_path, '"query"'.join(text.rsplit('"question"', 1)).encode())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_past_the_limit_is_refused_without_being_held(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(opening, "_LARGEST_WHOLE", limit := 2**22)
    assert len(read(tmp_path, pack(LINES.encode().ljust(limit)))) == len(RECORDS)
    content = pack(LINES.encode().ljust(limit + 1))
    tracemalloc.start()
    with pytest.raises(InputError, match=r"q\.json holds over 4,194,304 bytes"):
        read(tmp_path, content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < limit // 4
