"""From the logits of a question's windows to its answer, and that answer's scores as SQuAD's scripts define them."""

import math
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from regrow.tasks.squad.config import QuestionsSection
from regrow.tasks.squad.windows import NO_ANSWER, Window

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


class Answer(NamedTuple):
    """`text` is `context[start:end]`, and empty where there is no answer."""

    text: str
    start: int | None
    end: int | None
    score: float | None
    """The logit of the best span less that of no answer. None if the context is empty."""


@dataclass(frozen=True)
class Decoder:
    """Takes the best span of at most `longest` tokens, unless no answer beats it by more than `threshold`."""

    longest: int
    threshold: float = math.inf

    def answer(self, windows: Sequence[Window], starts: Iterable[Tensor], ends: Iterable[Tensor]) -> Answer:
        """Most windows of a long context rightly see no answer, so the one that is least sure of that decides."""
        rows = list(zip(windows, starts, ends, strict=True))
        spans = [self._best_span(*row) for row in rows if row[0].part]
        if not spans:
            return Answer("", None, None, None)
        best, start, end = max(spans, key=lambda span: span[0])
        score = best - min(float(start[NO_ANSWER] + end[NO_ANSWER]) for _, start, end in rows)
        if -score > self.threshold:
            return Answer("", None, None, score)
        return Answer(windows[0].question.context[start:end], start, end, score)

    def _best_span(self, window: Window, starts: Tensor, ends: Tensor) -> tuple[float, int, int]:
        """The logit, start and end of the best span in the window's context. The last two count characters."""
        longest = min(self.longest, len(window.part))
        following = F.pad(ends[window.positions], (0, longest - 1), value=-math.inf).unfold(0, longest, 1)
        logits = starts[window.positions, None] + following
        first, more = divmod(int(logits.argmax()), longest)
        more = min(more, len(window.part) - 1 - first)  # a NaN wins even past the end
        return float(logits[first, more]), *window.characters(window.offset + first, window.offset + first + more)


def decoder_for(section: QuestionsSection, *, version_2: bool) -> Decoder:
    usual = 0.0 if version_2 else math.inf
    return Decoder(section.answer_length, usual if section.no_answer_threshold is None else section.no_answer_threshold)


def exact_match_and_f1(prediction: str, golds: Sequence[str], *, version_2: bool) -> tuple[float, float]:
    """Each as a fraction, against the gold answer that suits it best. No `golds` means that "" is right.

    The versions differ only over texts without a word, such as ".": 2.0 takes them for no answer, and 1.1 gives F1 0.
    """
    predicted, accepted = _words(prediction), [_words(gold) for gold in golds]
    if version_2:
        accepted = [words for words in accepted if words]
    exact = float(predicted in (accepted or [[]]))
    if version_2 and not accepted:
        return exact, exact
    return exact, max((_f1(predicted, words) for words in accepted), default=0.0)


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold)) if shared else 0.0
