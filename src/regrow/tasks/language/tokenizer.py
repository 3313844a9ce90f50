"""Turning text into tokens and back: as bytes, or by any tokenizer of the `tokenizers` library."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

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


@dataclass(frozen=True)
class ByteTokenizer:
    """A token is a byte of UTF-8. Only generated data has a larger `size`."""

    size: int = 256
    files: ClassVar[dict[str, bytes]] = {}
    boundary = 0xFF  # opens each document; UTF-8 has no use for this byte
    start = None

    def encode(self, texts: Sequence[str]) -> Iterator[tuple[Integers, Integers]]:
        """Each text's tokens, and how many of its bytes each stands for."""
        for text in texts:
            tokens = np.frombuffer(text.encode(), np.uint8)
            yield tokens, np.ones_like(tokens)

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

    def _usual_boundary(self) -> int:
        boundary = next((name for name in _BOUNDARIES if self._backend.token_to_id(name) is not None), _BOUNDARIES[0])
        self._backend.add_special_tokens([boundary])
        return self._backend.token_to_id(boundary)

    def encode(self, texts: Sequence[str]) -> Iterator[tuple[Integers, Integers]]:
        """Each text's tokens, and how many of its bytes each stands for, those that the tokenizer drops included."""
        for text, encoding in zip(texts, self._backend.encode_batch(texts, add_special_tokens=False), strict=True):
            utf8 = np.frombuffer(text.encode(), np.uint8)
            character_starts = np.append(np.flatnonzero(utf8 & 0xC0 != 0x80), len(utf8))
            ends = character_starts[[end for _, end in encoding.offsets]]
            ends[-1:] = len(utf8)
            yield np.array(encoding.ids, np.int64), np.diff(np.maximum.accumulate(ends), prepend=0)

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
