"""Reading questions: the official SQuAD JSON, or one flat record for each question, as JSON Lines or in a list."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from regrow.base.errors import InputError
from regrow.data.formats.text import encodable, whole_text

_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_NEXT_BRACE = re.compile(r'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+([{}])', re.DOTALL)  # one in a string does not count
_WHOLE = re.compile(r"(-?[0-9]{1,15})(\.0)?")
_GROUPS = ("data", "paragraphs", "qas")
_FORM = 'give the official SQuAD JSON, or on each line one object such as {"question": "...", "context": "..."}'


class Gold(NamedTuple):
    """An annotated answer, and the character at which it is said to start."""

    text: str
    start: int | None


@dataclass(frozen=True)
class Question:
    """`answers` is empty if the context holds none, and None if the record gives none. `place` is for messages."""

    id: str
    text: str
    context: str
    answers: tuple[Gold, ...] | None = None
    place: str = ""

    def span(self) -> tuple[int, int] | None:
        """The characters of the first annotated answer that the context holds.

        Offsets drift when a tool counts bytes or line ends differently, so the nearest occurrence is the one meant.
        """
        for gold in self.answers or ():
            text = gold.text.strip()
            if starts := list(_occurrences(text, self.context)):
                said = (gold.start or 0) + gold.text.index(text)
                start = min(starts, key=lambda start: abs(start - said))
                return start, start + len(text)
        return None


class _Object(dict[str, Any]):
    """A JSON object that knows its file and line."""

    __slots__ = ("place",)
    place: str


def read_questions(files: Iterable[Path], context: str | None = None) -> list[Question]:
    """The questions of all files. `context` serves those that have none of their own."""
    questions: list[Question] = []
    for path in files:
        if not (found := parse_questions(whole_text(path), str(path), context)):
            raise InputError(f"{path} holds no question; {_FORM}")
        questions += found
    return questions


def parse_questions(text: str, source: str, context: str | None, first_line: int = 1) -> list[Question]:
    """The questions in a row of JSON values."""
    lines = _opening_lines(text, first_line)

    def placed(pairs: list[tuple[str, Any]]) -> _Object:
        found = _Object(pairs)
        found.place = f"{source}, line {next(lines)}"
        return found

    decoder = json.JSONDecoder(strict=False, parse_int=_integer, object_pairs_hook=placed)
    questions: list[Question] = []
    end, counted, line = 0, 0, first_line
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
            questions += questions_in(value, context, f"{source}, line {line}")
        except json.JSONDecodeError as error:
            where = f"{source}, line {first_line + error.lineno - 1}"
            raise InputError(f"{where} is not JSON ({error.msg}, column {error.colno}); {_FORM}") from None
        except RecursionError:
            raise InputError(f"{source}, line {line} is nested too deeply; {_FORM}") from None
    return questions


def questions_in(value: Any, context: str | None, place: str) -> Iterator[Question]:
    """The questions in one JSON value. A context holds for all those below it."""
    if isinstance(value, list):
        for part in value:
            yield from questions_in(part, context, place)
        return
    if not isinstance(value, dict):
        raise InputError(f"{place} has {value!r:.40} where an object belongs; {_FORM}")
    if isinstance(value, _Object):
        place = value.place
    if isinstance(value.get("context"), str):
        context = encodable(value["context"])
    if group := next((key for key in _GROUPS if key in value), None):
        yield from questions_in(value[group], context, place)
        return
    name = "" if value.get("id") is None else encodable(str(value["id"]))
    place = f"{place}, question {name!r:.60}" if name else place
    if context is None or not isinstance(value.get("question"), str):
        raise InputError(f"{place} has no {'context' if context is None else 'question'!r} that is text; {_FORM}")
    yield Question(name, encodable(value["question"]).strip(), context, _answers_of(value, place), place)


def has_unanswerable(questions: Iterable[Question]) -> bool:
    """What tells version 2.0 from 1.1."""
    return any(question.answers == () for question in questions)


def _opening_lines(text: str, line: int) -> Iterator[int]:
    """The line on which each JSON object opens, in the order in which they close, as the decoder finishes them."""
    opened = []
    for brace in _NEXT_BRACE.finditer(text):
        line += text.count("\n", *brace.span())
        if brace[1] == "{":
            opened.append(line)
        else:
            yield opened.pop()


def _occurrences(text: str, context: str) -> Iterator[int]:
    start = -1
    while (start := context.find(text, start + 1)) >= 0:
        yield start


def _answers_of(record: dict[str, Any], place: str) -> tuple[Gold, ...] | None:
    answers = record.get("answers")
    if record.get("is_impossible") is True:
        return ()
    if answers is None:
        return None
    if isinstance(answers, dict) and isinstance(texts := answers.get("text"), list):  # a list for each field
        starts = answers.get("answer_start")
        starts = starts if isinstance(starts, list) and len(starts) == len(texts) else [None] * len(texts)
        answers = [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=True)]
    golds = [_gold(answer, place) for answer in (answers if isinstance(answers, list) else [answers])]
    return tuple(gold for gold in golds if gold.text.strip())


def _gold(answer: Any, place: str) -> Gold:
    text, start = (answer.get("text"), answer.get("answer_start")) if isinstance(answer, dict) else (answer, None)
    number = _WHOLE.fullmatch(str(start))
    if not isinstance(text, str) or not (number or start is None):
        raise InputError(f'{place} has the answer {answer!r:.80}; write it as {{"text": "Paris", "answer_start": 17}}')
    return Gold(encodable(text), int(number[1]) if number else None)


def _integer(digits: str) -> int | str:
    """A long one can only be an id, and Python refuses to convert the longest."""
    return int(digits) if len(digits) < 20 else digits
