"""The sequences that BERT's own `create_pretraining_data.py` wrote, which are paired and masked already."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from regrow.base.errors import InputError
from regrow.data.corpus.arrays import Arrays, Integers
from regrow.data.corpus.source import Source
from regrow.data.formats.tfrecord import Features, read_features
from regrow.tasks.bert_pretrain.examples import Example

_BY_TOKEN = ("input_ids", "input_mask", "segment_ids")
_BY_PREDICTION = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
_NEXT = "next_sentence_labels"
_HINT = "give files as BERT's create_pretraining_data.py writes them"
_RUN = 8  # records share text if they have this many tokens in a row in common, or the whole of a shorter segment
_WEIGHTS = np.cumprod(np.full(_RUN, 0x9E3779B97F4A7C15, np.uint64))
log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Records:
    """The files are checked once, and their sequences kept in the cache without the padding."""

    stored: Arrays
    chosen: Arrays | None = None
    """If only some of the records train, its `train` has their indices."""

    @classmethod
    def of(cls, source: Source, length: int, vocab_size: int) -> "Records":
        def parts() -> Iterator[dict[str, Any]]:
            yield {"bounds": [end := 0]}
            with source.reading("Checking the records") as track:
                for path in source.files:
                    for where, features in read_features(path, track):
                        tokens, second, positions, labels, unrelated = _example(features, where, length, vocab_size)
                        values = np.concatenate([[len(tokens), second, unrelated], tokens, positions, labels])
                        yield {"values": values, "bounds": [end := end + len(values)]}

        dtypes = {"values": np.min_scalar_type(max(length, vocab_size)), "bounds": np.int64}
        return cls(source.arrays(f"records-{length}-{vocab_size}", dtypes, parts()))

    @property
    def fingerprint(self) -> str:
        return f"{self.stored.digest}:{self.chosen.digest}" if self.chosen else self.stored.digest

    def __len__(self) -> int:
        return len(self.chosen["train"]) if self.chosen else len(self.stored["bounds"]) - 1

    def at(self, index: int, span: range, draw: Random) -> Example:
        return self.read(int(self.chosen["train"][index]) if self.chosen else index)

    def read(self, index: int) -> Example:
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


def held_apart(source: Source, records: Records, most: int, spare: int) -> tuple[Records, range]:
    """The records that train, and the last ones, which validate. Those that share text with the last do neither.

    BERT's files hold each text many times over, under other masks and in other pairs, so records repeat each other.
    Up to `most` validate: as many as take no more than `spare` records from training, or else one, if it leaves half.
    """
    count = len(records)

    def parts() -> Iterator[dict[str, Integers]]:
        latest = np.fromiter(_latest_sharing(records, range(count - most, count)), np.int64, count)
        # Holding out the last `n + 1` records takes `taken[n]` from training.
        taken = np.bincount(count - 1 - latest[latest >= 0], minlength=most).cumsum()
        held_out = np.count_nonzero(taken <= min(spare, count - 1)) or int(taken[0] <= count // 2)
        yield {"train": np.flatnonzero(latest < count - held_out), "val": np.arange(count - held_out, count)}

    chosen = source.arrays(f"apart-{most}-{spare}", {"train": np.int64, "val": np.int64}, parts())
    if not len(chosen["val"]):
        log.warning("%s repeats one text too often to hold any out; give data.val_path to validate.", source.label)
    return Records(records.stored, chosen), range(count - len(chosen["val"]), count)


def _latest_sharing(records: Records, last: range) -> Iterator[int]:
    """For each record, the latest of the `last` that it is or shares text with, or else -1."""
    runs = [_runs(records.read(index)) for index in reversed(last)]
    known, first = np.unique(np.concatenate(runs), return_index=True)
    holders = np.repeat(last[::-1], [len(each) for each in runs])[first]
    for index in range(len(records)):
        own = _runs(records.read(index))
        places = known.searchsorted(own).clip(max=len(known) - 1)
        yield int(holders[places[known[places] == own]].max(initial=-1))


def _runs(example: Example) -> Integers:
    """A hash of each run of the text as it was before masking, and of each short segment. There is at least one."""
    tokens = example.tokens.astype(np.uint64) + np.uint64(1)
    tokens[example.positions] = example.labels + 1
    segments = tokens[1 : example.second - 1], tokens[example.second : -1]
    text = np.concatenate(segments)
    short = [each @ _WEIGHTS[: len(each)] for each in (*segments, text) if 0 < len(each) < _RUN or not len(text)]
    long = sliding_window_view(text, _RUN) @ _WEIGHTS if len(text) >= _RUN else text[:0]
    return np.concatenate([long, np.array(short, np.uint64)])
