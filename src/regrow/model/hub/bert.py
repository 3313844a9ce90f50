"""From the `model` section to a transformers model and its tokenizer."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.config.sparsity import SparsitySection
from regrow.data.formats.text import whole_text
from regrow.data.paths import existing
from regrow.model.hub.bert_section import BertSection
from regrow.model.hub.origin import Origin, drawn_by_name, quietly, transformers

ANSWERING = "AutoModelForQuestionAnswering"
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def origin_of(section: BertSection, files: Mapping[str, bytes]) -> Origin | None:
    """A checkpoint's own `files` if there are any, or else `model.pretrained`. None for an untrained model."""
    return Origin.stored(files) or (Origin.named(section.pretrained) if section.pretrained else None)


def load_model(
    kind: str,
    section: BertSection,
    origin: Origin | None,
    tokenizer: Any,
    sparsity: SparsitySection | None = None,
    **head: Any,
) -> Any:
    """The model, by the name of an auto class. `tokenizer` may be None where the data is tokens already.

    `head` has fields of the model's config that follow from the data, such as its classes.
    """
    if section.keep_layers and not origin:
        raise InputError("model.keep_layers chooses among pretrained layers; give model.num_hidden_layers instead")
    activations = transformers().activations.ACT2FN
    if section.hidden_act and section.hidden_act not in activations:
        raise InputError(f"model.hidden_act is {section.hidden_act!r}; {suggest(section.hidden_act, activations)}")
    if origin:
        changes = section.changes
        if origin.is_stored and section.keep_layers:  # the checkpoint has only the layers that were kept
            changes.pop("num_hidden_layers", None)
        config = origin.config(**changes)
        if kind == ANSWERING and not origin.is_stored:
            config.num_labels = 2  # the start and the end, whatever classes the weights were trained for
    else:
        fitted = {} if tokenizer is None else {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
        with quietly():
            config = transformers().BertConfig(**fitted | section.changes)
    if tokenizer is not None and len(tokenizer) > config.vocab_size:
        raise InputError(
            f"the tokenizer has {len(tokenizer):,} tokens, and the model only {config.vocab_size:,}; "
            "give the model's own tokenizer, or leave out model.vocab_size"
        )
    config.update(head)
    return origin.model(kind, config, sparsity, section.keep_layers) if origin else drawn_by_name(kind, config)


def load_tokenizer(name: str | None, origin: Origin | None) -> Any:
    """The tokenizer that `data.tokenizer` names, or else the model's. A checkpoint's own always comes first."""
    hint = "set data.tokenizer to a vocab.txt file, a folder, or a hub name such as google-bert/bert-base-uncased"
    if name and not (origin and origin.is_stored):
        if name.lower().endswith(".txt"):
            tokenizer = word_pieces(_read_vocabulary(name))
        else:
            tokenizer = Origin.named(name, "data.tokenizer").tokenizer(hint)
        if origin:
            _require_same_tokens(tokenizer, name, origin)
        return tokenizer
    if origin is None:
        raise InputError(f"an untrained model has no tokenizer; give model.pretrained, or {hint}")
    return origin.tokenizer(hint)


def word_pieces(vocabulary: list[str]) -> Any:
    """BERT's tokenizer. It keeps case and accents if the vocabulary has capitals."""
    cased = any(token.isascii() and token.isalpha() and not token.islower() for token in vocabulary)
    numbered = {token: index for index, token in enumerate(vocabulary)}
    return transformers().BertTokenizer(vocab=numbered, do_lower_case=not cased)


def dense_layers(model: nn.Module) -> tuple[str, ...]:
    """The layers outside the encoder's stack, such as the heads and the pooler, which `sparsity` leaves alone."""
    stacks = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return tuple(name for name in linear if not name.startswith(stacks))


def _require_same_tokens(tokenizer: Any, name: str, origin: Origin) -> None:
    """The embedding and the vocabulary head know tokens by number. Only an unused number may get another token."""
    try:
        own = origin.tokenizer("").get_vocab()
    except InputError:  # weights that come without a tokenizer need data.tokenizer
        return
    given = {number: token for token, number in tokenizer.get_vocab().items()}
    for token, number in sorted(own.items(), key=lambda entry: entry[1]):
        if given.get(number, token) != token and not token.startswith("[unused"):
            raise InputError(
                f"data.tokenizer {name} has {given[number]!r} as token {number}, and {origin.label} was trained with "
                f"{token!r} there; leave out data.tokenizer, or leave out model.pretrained to train from scratch"
            )


def _read_vocabulary(name: str) -> list[str]:
    if not (path := existing(name)):
        raise InputError(f"data.tokenizer: {name} does not exist; give a BERT vocabulary, with one token a line")
    tokens = [line.strip(" \t") for line in whole_text(path).rstrip(" \t\n").split("\n")]
    if missing := [token for token in SPECIAL_TOKENS if token not in tokens]:
        raise InputError(f"data.tokenizer: {path} lacks {missing[0]}; give a BERT vocabulary, with one token a line")
    lines: dict[str, int] = {}
    for line, token in enumerate(tokens, 1):
        if (first := lines.setdefault(token, line)) != line:
            raise InputError(f"data.tokenizer: {path} has {token!r} on lines {first} and {line}; rename one of them")
    return tokens
