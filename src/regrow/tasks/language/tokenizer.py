"""Turning text into tokens and back: as bytes, or by any tokenizer of the `tokenizers` library."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from regrow.base.errors import InputError
from regrow.base.extras import library
from regrow.data.corpus.arrays import Integers
from regrow.data.corpus.source import even_sample
from regrow.data.formats.text import whole_text
from regrow.data.paths import existing
from regrow.model.hub.origin import Origin

_FILE = "tokenizer.json"
_MARKS = "document-tokens.json"
_BOUNDARIES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Encoded(NamedTuple):
    """The tokens of several texts in one row."""

    tokens: Integers
    sizes: Integers
    """How many bytes of text each token stands for, those that the tokenizer drops included."""
    counts: list[int]
    """How many tokens each text has."""


@dataclass(frozen=True)
class ByteTokenizer:
    """A token is a byte of UTF-8. Only generated data has a larger `size`."""

    size: int = 256
    files: ClassVar[dict[str, bytes]] = {}
    boundary = 0xFF  # opens each document; UTF-8 has no use for this byte
    start = None

    def encode(self, texts: Sequence[str]) -> Encoded:
        utf8 = [text.encode() for text in texts]
        tokens = np.frombuffer(b"".join(utf8), np.uint8)
        return Encoded(tokens, np.ones_like(tokens), list(map(len, utf8)))

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token for token in tokens if token < self.boundary).decode(errors="replace")


class SubwordTokenizer:
    """A tokenizer of the `tokenizers` library, from its `tokenizer.json`.

    A pretrained model has `marks`, a JSON list of two tokens: the `boundary` that ends its documents, and the `start`
    that it expects before every text, or null.
    """

    def __init__(self, definition: bytes, origin: str, marks: bytes | None = None) -> None:
        tokenizers = library("tokenizers")
        try:
            self._backend = tokenizers.Tokenizer.from_buffer(definition)
        except ValueError as error:
            raise InputError(f"{origin} is not a tokenizer.json of the tokenizers library: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.boundary: int
        self.start: int | None
        self.boundary, self.start = json.loads(marks) if marks else (self._usual_boundary(), None)
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.files = {_FILE: definition} | ({_MARKS: marks} if marks else {})
        self._lengths = self._byte_lengths()

    def _byte_lengths(self) -> Integers | None:
        """Each token's bytes, if this is a plain byte-level BPE, whose tokens spell the text a letter for a byte."""
        backend, tokenizers = self._backend, library("tokenizers")
        byte_level, model, vocabulary = tokenizers.pre_tokenizers.ByteLevel, backend.model, backend.get_vocab()
        added = backend.get_added_tokens_decoder().values()
        if not (
            backend.normalizer is None
            and backend.post_processor is None
            and isinstance(backend.pre_tokenizer, byte_level)
            and not backend.pre_tokenizer.add_prefix_space
            and isinstance(model, tokenizers.models.BPE)
            and not (model.continuing_subword_prefix or model.end_of_word_suffix)
            and all(model.token_to_id(letter) is not None for letter in byte_level.alphabet())
            and all(token.content.isascii() and not (token.lstrip or token.rstrip) for token in added)
        ):
            return None
        lengths = np.zeros(self.size, np.int64)
        lengths[list(vocabulary.values())] = list(map(len, vocabulary))
        return lengths

    def _usual_boundary(self) -> int:
        boundary = next((name for name in _BOUNDARIES if self._backend.token_to_id(name) is not None), _BOUNDARIES[0])
        self._backend.add_special_tokens([boundary])
        return self._backend.token_to_id(boundary)

    def encode(self, texts: Sequence[str]) -> Encoded:
        """A character that is split over several tokens counts towards the first."""
        # Most of the work in Python, which only one core can do at a time, is to list where each token ends.
        encode = self._backend.encode_batch if self._lengths is None else self._backend.encode_batch_fast
        encodings = encode(texts, add_special_tokens=False)
        counts = np.array(list(map(len, encodings)), np.int64)
        tokens = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)
        utf8 = np.frombuffer("".join(texts).encode(), np.uint8)
        is_start = np.append(utf8 & 0xC0 != 0x80, True)
        if self._lengths is not None:
            ends = self._lengths[tokens].cumsum()
            while (inside := ~is_start[ends]).any():
                ends += inside
            return Encoded(tokens, np.diff(ends, prepend=0), counts.tolist())

        character_starts, bounds = np.flatnonzero(is_start), np.cumsum([0, *map(len, texts)])
        ends = np.array([end for encoding in encodings for _, end in encoding.offsets], np.int64)
        ends += np.repeat(bounds[:-1], counts)
        has_tokens, stops = counts > 0, counts.cumsum()
        ends[stops[has_tokens] - 1] = bounds[1:][has_tokens]  # a text's last token takes all that is left of it
        ends = np.maximum.accumulate(ends)
        starts = np.roll(ends, 1)
        starts[(stops - counts)[has_tokens]] = bounds[:-1][has_tokens]
        return Encoded(tokens, character_starts[ends] - character_starts[starts], counts.tolist())

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode([token for token in tokens if token != self.boundary], skip_special_tokens=False)


Tokenizer = ByteTokenizer | SubwordTokenizer


def holds_tokenizer(files: Mapping[str, bytes]) -> bool:
    return _FILE in files


def stored_tokenizer(files: Mapping[str, bytes], vocab_size: int | None) -> Tokenizer:
    """The tokenizer that a checkpoint's files hold. Bytes need no file."""
    if holds_tokenizer(files):
        return SubwordTokenizer(files[_FILE], f"the checkpoint's {_FILE}", files.get(_MARKS))
    return ByteTokenizer(vocab_size or 256)


def named_tokenizer(name: str) -> SubwordTokenizer:
    """The tokenizer in a file, in a model's folder or on the hub."""
    path = existing(name)
    if path and not path.is_dir():
        return SubwordTokenizer(whole_text(path).encode(), f"data.tokenizer: {path}")
    if not path and name.lower().endswith(".json"):
        raise InputError(f"data.tokenizer: {name} does not exist")
    choices = "bytes, bpe, a tokenizer.json file, or a hub name such as openai-community/gpt2"
    origin = Origin(f"data.tokenizer {name}", str(path or name), hint=f"Give {choices}.")
    tokenizer = origin.tokenizer(hint := f"give {choices}")
    if not tokenizer.is_fast:
        raise InputError(f"{origin.label} has no tokenizer.json; {hint}")
    return SubwordTokenizer(tokenizer.backend_tokenizer.to_str().encode(), origin.label)


def pretrained_tokenizer(tokenizer: Any, label: str) -> SubwordTokenizer:
    """A transformers model's own, which marks documents with the tokens that the model was trained with."""
    if not tokenizer.is_fast or tokenizer.eos_token_id is None:
        raise InputError(f"{label} needs a tokenizer.json and an eos_token; save such a tokenizer in its folder")
    definition = tokenizer.backend_tokenizer.to_str().encode()
    start = tokenizer.bos_token_id if tokenizer("").input_ids[:1] == [tokenizer.bos_token_id] else None
    return SubwordTokenizer(definition, label, json.dumps([tokenizer.eos_token_id, start]).encode())


def train_bpe(texts: Iterable[str], vocab_size: int) -> bytes:
    """The `tokenizer.json` of a byte-level BPE. The same texts always give the same file."""
    tokenizers = library("tokenizers")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[_BOUNDARIES[0]],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(even_sample(texts), trainer)
    return tokenizer.to_str().encode()
