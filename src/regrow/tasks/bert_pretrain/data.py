"""From the `data` section to the sequences for training and validation, laid out in rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.seeding import derive_seed
from regrow.base.task import BatchedData
from regrow.data.corpus.source import Source
from regrow.data.corpus.split import Sources, Split, held_out_of
from regrow.data.formats.tfrecord import is_tfrecord
from regrow.tasks.bert_pretrain.config import PretrainConfig, PretrainDataSection
from regrow.tasks.bert_pretrain.examples import Example, Generated, Masking
from regrow.tasks.bert_pretrain.pairs import Pairs, tokenised
from regrow.tasks.bert_pretrain.records import Records, held_apart

_MOST_HELD_OUT = 10_000


Examples = Pairs | Records | Generated
"""`at(index, span, draw)` gives one. What is random comes from `draw`, and any unrelated text from within `span`."""


class Targets(NamedTuple):
    """In the order of the sequences, however they are laid out."""

    tokens: Tensor
    """The true token at each masked position."""
    unrelated: Tensor
    """Each sequence's next-sentence label."""


@dataclass(frozen=True)
class Sequences(BatchedData):
    """The examples in `span`. Without a `seed` they are drawn alike in every epoch and run, as validation needs."""

    examples: Examples
    span: range
    pad: int
    pack: bool
    seed: int | str | None = None

    def __len__(self) -> int:
        return len(self.span)

    def fetch(self, indices: Tensor, epoch: int) -> tuple[dict[str, Tensor], Targets]:
        address = ("val",) if self.seed is None else (self.seed, "masking", epoch)
        examples = [
            self.examples.at(self.span[index], self.span, Random(derive_seed(*address, index)))
            for index in indices.tolist()
        ]
        return lay_out(examples, self.pad, pack=self.pack)

    def fingerprint(self) -> str:
        return f"{self.examples.fingerprint}:{self.span.start}:{self.span.stop}"


def holds_text(source: Source) -> bool:
    """Whether the files are text, and not TFRecord."""
    kinds = {is_tfrecord(file): file for file in source.files if file.stat().st_size}
    if len(kinds) > 1:
        raise InputError(
            f"{source.label} mixes TFRecord files, such as {kinds[True]}, with others, such as {kinds[False]}; "
            "give files of one kind"
        )
    return True not in kinds


def data_sets(
    config: PretrainConfig, sources: Sources | None, split: Split, tokenizer: Any, model_config: Any
) -> tuple[Sequences, Sequences | None]:
    data = config.data
    examples_of = partial(_examples, data=data, tokenizer=tokenizer, vocab_size=model_config.vocab_size)
    sequences = partial(Sequences, pad=model_config.pad_token_id or 0, pack=data.pack)
    examples, val = examples_of(sources.train if sources else None), None
    span = range(len(examples))
    if sources and sources.val:
        if val_examples := examples_of(sources.val):
            val = sequences(val_examples, range(len(val_examples)))
    elif held_out := min(held_out_of(len(span), data.holdout, _MOST_HELD_OUT), len(span) - 1):
        if sources and split is Split.APART and isinstance(examples, Records):
            spare = held_out_of(len(span), data.holdout, len(span))
            kept, last = held_apart(sources.train, examples, held_out, spare)
            return sequences(kept, range(len(kept)), seed=config.seed), sequences(examples, last) if last else None
        span, val = span[:-held_out], sequences(examples, span[-held_out:])
    return sequences(examples, span, seed=config.seed), val


def _examples(source: Source | None, data: PretrainDataSection, tokenizer: Any, vocab_size: int) -> Examples:
    masking = partial(Masking.of, data.masked, data.max_masked, tokenizer, vocab_size)
    if source is None:
        return Generated(data.generated or 0, data.length, masking())
    examples: Examples
    if not holds_text(source):
        examples = Records.of(source, data.length, vocab_size)
    elif tokenizer is None:
        raise InputError(f"{source.label} is text; set data.tokenizer to the one that made the TFRecord files")
    else:
        examples = Pairs.of(source, tokenised(source, tokenizer, data.split_documents), data.length, masking())
    if not len(examples) and not source.is_held_out_end:  # a tiny text may end in none
        raise InputError(f"{source.label} holds no sequence of two tokens or more; give more data")
    return examples


def lay_out(examples: Sequence[Example], pad: int, *, pack: bool) -> tuple[dict[str, Tensor], Targets]:
    """BERT's keywords, and for the head where the `masked` positions and each sequence's `start` are in the flat rows.

    The rows are as long as the longest sequence. A packed sequence sees only itself and counts its positions from 0.
    """
    sizes = [len(example.tokens) for example in examples]
    width = max(sizes)
    starts = first_fit(sizes, width) if pack else [row * width for row in range(len(sizes))]
    rows = max(starts) // width + 1

    laid = np.zeros((4, rows * width), np.int64)
    tokens, segments, positions, owners = laid
    tokens.fill(pad)
    for owner, (example, start, size) in enumerate(zip(examples, starts, sizes, strict=True), 1):
        place = slice(start, start + size)
        tokens[place], positions[place], owners[place] = example.tokens, np.arange(size), owner
        segments[place][example.second :] = 1

    input_ids, token_type_ids, position_ids, owner_ids = torch.from_numpy(laid).unflatten(1, (rows, width))
    inputs = {"input_ids": input_ids, "token_type_ids": token_type_ids}
    if rows < len(examples):
        # Padding sees padding, since a query that sees nothing gives NaN on some kernels.
        inputs |= {
            "position_ids": position_ids,
            "attention_mask": owner_ids[:, None, :, None] == owner_ids[:, None, None],
        }
    elif min(sizes) < width:
        inputs["attention_mask"] = owner_ids > 0

    masked = np.concatenate([start + example.positions for example, start in zip(examples, starts, strict=True)])
    labels = np.concatenate([example.labels for example in examples])
    targets = Targets(torch.from_numpy(labels), torch.tensor([example.unrelated for example in examples]))
    return inputs | {"masked": torch.from_numpy(masked), "starts": torch.tensor(starts)}, targets


def first_fit(sizes: Sequence[int], width: int) -> list[int]:
    """Where each sequence starts in the flat rows. From the longest down, each goes in the first row with room."""
    starts, filled = [0] * len(sizes), np.zeros(len(sizes), np.int64)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        row = int(np.argmax(filled + sizes[index] <= width))
        starts[index] = row * width + int(filled[row])
        filled[row] += sizes[index]
    return starts
