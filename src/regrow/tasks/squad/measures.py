"""Exact match and F1, as SQuAD's own evaluation scripts define them."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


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
