"""Training BERT's kind of vocabulary on a text."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from regrow.base.errors import InputError
from regrow.base.extras import library
from regrow.data.corpus.source import Source, even_sample
from regrow.model.hub.bert import SPECIAL_TOKENS, word_pieces


def trained_tokenizer(source: Source, size: int) -> Any:
    texts = (piece.text for piece in source.pieces("Training the vocabulary"))
    file = source.file(f"wordpiece-{size}", "vocab.json", lambda: json.dumps(train_vocabulary(texts, size)))
    if len(vocabulary := json.loads(file.read_bytes())) == len(SPECIAL_TOKENS):
        raise InputError(f"{source.label} holds no text, or model.vocab_size {size} has no room for any of it")
    return word_pieces(vocabulary)


def train_vocabulary(texts: Iterable[str], size: int) -> list[str]:
    """At most `size` uncased word pieces. The same texts always give the same ones.

    The library's trainer breaks ties by the numbers of pieces, and numbers those such as `##a` in the order of a hash
    table. So the alphabet is settled here, and handed to it ready numbered.
    """
    tokenizers = library("tokenizers")
    normalise = tokenizers.normalizers.BertNormalizer(lowercase=True).normalize_str
    splitter = tokenizers.pre_tokenizers.BertPreTokenizer()
    sample = [normalise(text) for text in even_sample(texts)]

    characters = [character for character, _ in Counter("".join(sample)).most_common() if not character.isspace()]
    room = max(size - len(SPECIAL_TOKENS), 0) // 2
    alphabet, rare = sorted(characters[:room]), dict.fromkeys(map(ord, characters[room:]), " ")
    inside_words = [f"##{each}" for each in alphabet if len(splitter.pre_tokenize_str(normalise(f"a{each}"))) == 1]

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    tokenizer.pre_tokenizer = splitter
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size, special_tokens=[*SPECIAL_TOKENS, *alphabet, *inside_words], show_progress=False
    )
    tokenizer.train_from_iterator((text.translate(rare) for text in sample), trainer)
    vocabulary = tokenizer.get_vocab()
    return sorted(vocabulary, key=vocabulary.get)
