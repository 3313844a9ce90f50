"""The task's data sets: tables that are read, split, tokenised, and padded a micro-batch at a time."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.task import BatchedData
from regrow.base.wording import counted
from regrow.data.formats.text import encodable
from regrow.tasks.encoder import longest_input
from regrow.tasks.text.augment import Augmenter, Tokens, novelty
from regrow.tasks.text.columns import Example, read_examples
from regrow.tasks.text.config import TableSection
from regrow.tasks.text.labels import Labels, names_in

_USUAL_LENGTH = 512
_TEXTS_AT_A_TIME = 1024

log = logging.getLogger("regrow")


class Tables:
    """The examples that `data` names. Each file is read when it is first needed, so scoring needs no training data."""

    def __init__(self, section: TableSection, classes: Collection[str]) -> None:
        self.section, self.classes = section, classes

    @cached_property
    def all_of_path(self) -> list[Example]:
        return self._read(self.section.path, "data.path")

    @property
    def validates(self) -> bool:
        return bool(self.section.val_path or (self.section.path and self.section.holdout))

    def train(self) -> list[Example]:
        held_out = set() if self.section.val_path else self._held_out
        return [example for at, example in enumerate(self.all_of_path) if at not in held_out]

    def val(self) -> list[Example]:
        if self.section.val_path:
            return self._read(self.section.val_path, "data.val_path")
        return [self.all_of_path[at] for at in sorted(self._held_out)]

    @cached_property
    def _held_out(self) -> set[int]:
        """A text's hash decides, so copies stay together, and neither the seed nor the order of the rows matters."""
        examples, share = self.all_of_path, self.section.holdout
        if not share:
            return set()
        copies = defaultdict(list)
        for at, example in enumerate(examples):
            texts = sorted(" ".join(text.casefold().split()) for text in example.texts)
            copies[int.from_bytes(hashlib.sha256(ascii(texts).encode()).digest()[:8]) / 2**64].append(at)
        left = Counter(name for example in examples for name in names_in(example) if name in self.classes)
        chosen: set[int] = set()
        for place, rows in sorted(copies.items())[:-1]:
            if place >= share and chosen:
                break
            taken = Counter(name for at in rows for name in names_in(examples[at]) if name in left)
            if all(left[name] > count for name, count in taken.items()):  # every class keeps a text to train on
                left.subtract(taken)
                chosen.update(rows)
        if not chosen:
            raise InputError(
                f"{examples[0].path} has too few texts to hold any out; give data.val_path or data.holdout 0"
            )
        return chosen

    def _read(self, paths: Sequence[Path], setting: str) -> list[Example]:
        if wrong := next((path for path in paths if path.is_dir() or not path.exists()), None):
            fault = "is a folder" if wrong.is_dir() else "does not exist"
            raise InputError(f"{setting}: {wrong} {fault}; give CSV, TSV, JSON Lines or Parquet files")
        return [example for path in paths for example in read_examples(path, self.section, self.classes)]


class Encoder:
    """From texts to the model's keywords."""

    def __init__(self, tokenizer: Any, model: Any, length: int | None) -> None:
        most = longest_input(model)
        self.texts_per_input: int = model.config.texts_per_input
        least = tokenizer.num_special_tokens_to_add(self.texts_per_input == 2) + self.texts_per_input
        if length and not least <= length <= most:
            raise InputError(f"data.length is {length:,}; give from {least} to {most:,}, which the model takes")
        if tokenizer.pad_token_id is None:
            raise InputError("the model's tokenizer has no padding token; give an encoder, such as a BERT")
        self.length = length or min(_USUAL_LENGTH, most if most > 0 else _USUAL_LENGTH)
        self._tokenizer = tokenizer
        self._has_segments = self.texts_per_input == 2 and getattr(model.config, "type_vocab_size", 0) > 1

    def tokens(self, inputs: Sequence[Sequence[str]]) -> list[Tokens]:
        """Each input is one text or a pair. What is too long loses its end, and one without tokens gets a pad token."""
        keys = ["input_ids", "token_type_ids"][: 1 + self._has_segments]
        found: list[Tokens] = []
        for start in range(0, len(inputs), _TEXTS_AT_A_TIME):
            sides = [list(map(encodable, side)) for side in zip(*inputs[start : start + _TEXTS_AT_A_TIME], strict=True)]
            encoded = self._tokenizer(*sides, truncation=True, max_length=self.length, return_token_type_ids=True)
            found += (np.array(row, np.int32) for row in zip(*(encoded[key] for key in keys), strict=True))
        nothing = np.array([[self._tokenizer.pad_token_id], [0]][: len(keys)], np.int32)
        return [row if row.size else nothing for row in found]

    def padded(self, rows: Sequence[Tokens]) -> dict[str, Tensor]:
        """As long as the longest row."""
        ids, segments, mask = parts = np.zeros((3, len(rows), max(row.shape[1] for row in rows)), np.int64)
        ids[:], on_the_left = self._tokenizer.pad_token_id, self._tokenizer.padding_side == "left"
        for at, row in enumerate(rows):
            real = slice(-row.shape[1], None) if on_the_left else slice(row.shape[1])
            parts[: len(row), at, real], mask[at, real] = row, 1
        inputs = {"input_ids": ids, "attention_mask": mask} | (
            {"token_type_ids": segments} if self._has_segments else {}
        )
        return {name: torch.from_numpy(part) for name, part in inputs.items()}


@dataclass(frozen=True)
class Targets:
    labels: Tensor
    validates: bool
    augmented: bool = False
    """The texts may have been changed, and the labels are those of the originals."""


class _Prepared(NamedTuple):
    tokens: list[Tokens]
    labels: Tensor
    digest: str


class Texts(BatchedData):
    def __init__(
        self,
        examples: Callable[[], list[Example]],
        encoder: Encoder,
        labels: Labels,
        *,
        by_number: bool,
        validates: bool,
        augmenter: Augmenter | None = None,
    ) -> None:
        self._examples, self._encoder, self._labels = examples, encoder, labels
        self._by_number, self._validates, self._augmenter = by_number, validates, augmenter

    @cached_property
    def _prepared(self) -> _Prepared:
        examples, encoder = self._examples(), self._encoder
        require_texts(examples, encoder.texts_per_input)
        labels = self._labels.targets(examples, by_number=self._by_number)
        tokens = encoder.tokens([example.texts for example in examples])
        if cut := sum(row.shape[1] == encoder.length for row in tokens):
            log.info("data.length, %d tokens, is reached by %s; no more is read.", encoder.length, counted(cut, "text"))
        if self._validates:  # neighbours of like length need next to no padding
            order = sorted(range(len(tokens)), key=lambda at: tokens[at].shape[1])
            tokens, labels = [tokens[at] for at in order], labels[order]
        return _Prepared(tokens, labels, digest_of(examples))

    def __len__(self) -> int:
        return len(self._prepared.tokens)

    def fetch(self, indices: Tensor, epoch: int) -> tuple[dict[str, Tensor], Targets]:
        tokens, labels, _ = self._prepared
        augmenter = self._augmenter
        rows = [augmenter.sample(tokens, at, epoch) if augmenter else tokens[at] for at in indices.tolist()]
        return self._encoder.padded(rows), Targets(labels[indices], self._validates, augmented=bool(augmenter))

    def novelty(self) -> float:
        return novelty(self._prepared.tokens)

    def fingerprint(self) -> str:
        return self._prepared.digest


def require_texts(examples: Sequence[Example], count: int) -> None:
    if wrong := next((example for example in examples if len(example.texts) != count), None):
        raise InputError(
            f"{wrong.path} has {counted(len(wrong.texts), 'column')} of text, and the model takes {count}; "
            "give data.text_key"
        )


def digest_of(examples: Sequence[Example]) -> str:
    content = hashlib.sha256()
    for example in examples:
        content.update(ascii((example.texts, example.label)).encode())
    return content.hexdigest()
