"""Cutting a context into overlapping windows that fit the model beside their question."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from regrow.base.errors import InputError
from regrow.tasks.encoder import longest_input
from regrow.tasks.squad.config import QuestionsSection
from regrow.tasks.squad.questions import Question

NO_ANSWER = 0
"""The position of `[CLS]`, at which the model points when a window does not hold the answer."""

_USUAL_LENGTH = 384
_TEXTS_AT_A_TIME = 1024


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    spans: NDArray[np.int32]
    """Each token's first character, and the one after its last."""


@dataclass(frozen=True)
class Window:
    """One row for the model: the question, and the tokens `part` of the context, from position `offset` on."""

    question: Question
    asked: NDArray[np.int32]
    context: Tokens
    part: range
    offset: int

    @property
    def positions(self) -> slice:
        """Where the context lies in the row."""
        return slice(self.offset, self.offset + len(self.part))

    def characters(self, first: int, last: int) -> tuple[int, int]:
        """The stretch of the context that these positions of the row, and those between them, stand for."""
        shift = self.part.start - self.offset
        return int(self.context.spans[first + shift, 0]), int(self.context.spans[last + shift, 1])

    def answer_tokens(self) -> range:
        """The context's tokens that the annotated answer touches, in this window or not."""
        if (span := self.question.span()) is None:
            return range(0)
        touched = np.flatnonzero((self.context.spans[:, 1] > span[0]) & (self.context.spans[:, 0] < span[1]))
        return range(touched[0], touched[-1] + 1) if len(touched) else range(0)

    def label(self) -> tuple[int, int]:
        """The positions of the answer's first and last tokens, if the window holds all of it."""
        answer, shift = self.answer_tokens(), self.offset - self.part.start
        if answer and answer[0] in self.part and answer[-1] in self.part:
            return answer[0] + shift, answer[-1] + shift
        return NO_ANSWER, NO_ANSWER


class _Piece(NamedTuple):
    """A piece of a row: text 0 is the question, text 1 the context, and None the one special `token`."""

    text: int | None
    token: int
    segment: int


class Cutter:
    """Each context is tokenised once, however many questions share it."""

    def __init__(self, tokenizer: Any, model: Any, section: QuestionsSection) -> None:
        if not tokenizer.is_fast:
            raise InputError("this tokenizer cannot map tokens back to characters; give one with a tokenizer.json")
        self.tokenizer = tokenizer
        self._typed = getattr(model.config, "type_vocab_size", 0) > 1
        self._template = _template_of(tokenizer)
        self._before_context = [piece.text for piece in self._template].index(1) - 1
        self._special = len(self._template) - 2

        limit = longest_input(model)
        self._length = length = section.length or min(_USUAL_LENGTH, limit)
        self._stride = length // 3 if section.stride is None else section.stride
        self._question_length = section.question_length or max(length // 6, 1)
        if length > limit:
            raise InputError(f"data.length is {length}, and the model has only {limit} positions; give at most that")
        if self._special + self._question_length + self._stride >= length:
            raise InputError(
                f"data.length {length} leaves no room for new text beside data.question_length "
                f"{self._question_length}, data.stride {self._stride} and {self._special} special tokens; "
                "give a greater length, or less of the others"
            )

    def cut(self, questions: Sequence[Question]) -> list[list[Window]]:
        """The windows of each question. Every token of its context is in at least one."""
        distinct = list(dict.fromkeys(question.context for question in questions))
        contexts = dict(zip(distinct, self._tokenise(distinct), strict=True))
        asked = self._tokenise([question.text for question in questions])
        return [
            self._windows(question, tokens.ids[: self._question_length], contexts[question.context])
            for question, tokens in zip(questions, asked, strict=True)
        ]

    def inputs(self, windows: Sequence[Window]) -> dict[str, Tensor]:
        """The model's keywords, padded only to the longest of these rows."""
        ids, types = zip(*map(self._row, windows), strict=True)
        inputs = {
            "input_ids": pad_sequence(list(ids), batch_first=True, padding_value=self.tokenizer.pad_token_id or 0),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        }
        return inputs | ({"token_type_ids": pad_sequence(list(types), batch_first=True)} if self._typed else {})

    def _tokenise(self, texts: Sequence[str]) -> Iterator[Tokens]:
        for start in range(0, len(texts), _TEXTS_AT_A_TIME):
            some = texts[start : start + _TEXTS_AT_A_TIME]
            found = self.tokenizer(some, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            for ids, spans in zip(found["input_ids"], found["offset_mapping"], strict=True):
                yield Tokens(np.array(ids, np.int32), np.array(spans, np.int32).reshape(-1, 2))

    def _windows(self, question: Question, asked: NDArray[np.int32], context: Tokens) -> list[Window]:
        size, room = len(context.ids), self._length - self._special - len(asked)
        starts = range(0, max(size - self._stride, 1), room - self._stride)
        offset = self._before_context + len(asked)
        return [Window(question, asked, context, range(start, min(start + room, size)), offset) for start in starts]

    def _row(self, window: Window) -> tuple[Tensor, Tensor]:
        texts = window.asked, window.context.ids[window.part.start : window.part.stop]
        parts = [np.array([piece.token]) if piece.text is None else texts[piece.text] for piece in self._template]
        types = np.repeat([piece.segment for piece in self._template], list(map(len, parts)))
        return torch.from_numpy(np.concatenate(parts)).long(), torch.from_numpy(types).long()


def with_whole_answer(windows: list[Window]) -> list[Window]:
    """A question's windows, and one more if they all cut its answer in two, as they can one longer than the stride."""
    first = windows[0]
    if len(windows) == 1 or any(window.label()[0] != NO_ANSWER for window in windows):
        return windows
    answer, room = first.answer_tokens(), len(first.part)
    if not 0 < len(answer) <= room:
        return windows
    start = min(max(answer.start - (room - len(answer)) // 2, 0), len(first.context.ids) - room)
    return [*windows, replace(first, part=range(start, start + room))]


def _template_of(tokenizer: Any) -> list[_Piece]:
    """Any pair of texts shows which special tokens go where, and which segment each part belongs to."""
    pair = tokenizer("a", "a", return_token_type_ids=True)
    pieces = list(map(_Piece, pair.sequence_ids(), pair["input_ids"], pair["token_type_ids"]))
    return [
        pieces[0],
        *(piece for before, piece in pairwise(pieces) if piece.text is None or piece.text != before.text),
    ]
