"""The sequences that BERT's own `create_pretraining_data.py` wrote, which are paired and masked already."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from regrow.base.errors import InputError
from regrow.data.corpus.arrays import Arrays
from regrow.data.corpus.source import Source
from regrow.data.formats.tfrecord import Features, read_features
from regrow.tasks.bert_pretrain.examples import Example

_BY_TOKEN = ("input_ids", "input_mask", "segment_ids")
_BY_PREDICTION = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
_NEXT = "next_sentence_labels"
_HINT = "give files as BERT's create_pretraining_data.py writes them"


@dataclass(frozen=True)
class Records:
    """The files are checked once, and their sequences kept in the cache without the padding."""

    stored: Arrays

    @classmethod
    def of(cls, source: Source, length: int, vocab_size: int) -> "Records":
        def parts() -> Iterator[dict[str, Any]]:
            yield {"bounds": [end := 0]}
            with source.reading("Checking the records") as advance:
                for path in source.files:
                    for where, features in read_features(path, advance):
                        tokens, second, positions, labels, unrelated = _example(features, where, length, vocab_size)
                        values = np.concatenate([[len(tokens), second, unrelated], tokens, positions, labels])
                        yield {"values": values, "bounds": [end := end + len(values)]}

        dtypes = {"values": np.min_scalar_type(max(length, vocab_size)), "bounds": np.int64}
        return cls(source.arrays(f"records-{length}-{vocab_size}", dtypes, parts()))

    @property
    def fingerprint(self) -> str:
        return self.stored.digest

    def __len__(self) -> int:
        return len(self.stored["bounds"]) - 1

    def at(self, index: int, span: range, draw: Random) -> Example:
        start, stop = self.stored["bounds"][index : index + 2]
        values = self.stored["values"][start:stop].astype(np.int64)
        size, second, unrelated = values[:3].tolist()
        positions, labels = values[3 + size :].reshape(2, -1)
        return Example(values[3 : 3 + size], second, positions, labels, unrelated)


def _example(features: Features, where: str, length: int, vocab_size: int) -> Example:
    def require(holds: object, fault: str, hint: str = _HINT) -> None:
        if not holds:
            raise InputError(f"{where} {fault}; {hint}")

    def side_by_side(names: tuple[str, ...]) -> Any:
        for name in names:
            require(name in features, f"has no feature {name}")
            require(len(features[name]) == len(features[names[0]]), f"has {names[0]} and {name} of unlike lengths")
        numbers = np.array([features[name] for name in names], np.float64)
        require(np.isfinite(numbers).all() and (numbers % 1 == 0).all(), f"has fractions among {', '.join(names)}")
        return numbers.clip(-(2**62), 2**62).astype(np.int64)

    tokens, real, segments = side_by_side(_BY_TOKEN)
    size = np.count_nonzero(real)
    require(size and (real[:size] == 1).all(), "has an input_mask that is not ones and then zeros")
    require(size <= length, f"has {size} tokens, and data.length is {length}", f"set data.length to {len(tokens)}")
    second = size - np.count_nonzero(segments[:size])
    require((segments[second:size] == 1).all(), "has segment_ids that are not zeros and then ones")

    positions, labels, weights = side_by_side(_BY_PREDICTION)
    require(((weights == 0) | (weights == 1)).all(), "has masked_lm_weights other than 0 and 1")
    positions, labels = positions[weights == 1], labels[weights == 1]
    require(((positions >= 0) & (positions < size)).all(), f"has masked_lm_positions outside its {size} tokens")
    every = np.concatenate([tokens[:size], labels])
    require(every.min() >= 0, "has a negative token")
    require(
        every.max() < vocab_size,
        f"has the token {every.max()}, and the model has only {vocab_size:,}",
        "set model.vocab_size, or data.tokenizer, to what the files were made with",
    )
    require(list(features.get(_NEXT, ())) in ([0], [1]), f"needs one 0 or 1 as {_NEXT}")
    return Example(tokens[:size], int(second), positions, labels, int(features[_NEXT][0]))
