"""Holding out records that share no text with those that train.

BERT's files hold each text many times over, under other masks and in other pairs, so any share of the records
repeats the text of the rest.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from regrow.data.corpus.arrays import Arrays, Integers
from regrow.data.corpus.source import Source
from regrow.tasks.bert_pretrain.examples import Example
from regrow.tasks.bert_pretrain.records import Records

_RUN = 8  # records share text if they have this many tokens in a row in common, or the whole of a shorter segment
_WEIGHTS = np.cumprod(np.full(_RUN, 0x9E3779B97F4A7C15, np.uint64))
_UNUSED = Random(0)

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Kept:
    """The records that train."""

    records: Records
    chosen: Arrays

    @property
    def fingerprint(self) -> str:
        return f"{self.records.fingerprint}:{self.chosen.digest}"

    def __len__(self) -> int:
        return len(self.chosen["train"])

    def at(self, index: int, span: range, draw: Random) -> Example:
        return self.records.at(int(self.chosen["train"][index]), span, draw)


def held_apart(source: Source, records: Records, most: int, spare: int) -> tuple[Kept, range]:
    """The records that train, and the last ones, which validate. Those that share text with the last do neither.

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
    return Kept(records, chosen), range(count - len(chosen["val"]), count)


def _latest_sharing(records: Records, last: range) -> Iterator[int]:
    """For each record, the latest of the `last` that it is or shares text with, or else -1."""
    runs = [_runs(records.at(index, last, _UNUSED)) for index in reversed(last)]
    known, first = np.unique(np.concatenate(runs), return_index=True)
    holders = np.repeat(last[::-1], [len(each) for each in runs])[first]
    for index in range(len(records)):
        own = _runs(records.at(index, last, _UNUSED))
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
