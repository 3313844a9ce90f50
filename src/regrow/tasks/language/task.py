"""From a config to the language task: its data, model, loss and reports."""

import math
from functools import partial

from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.numbers import Number
from regrow.base.task import Task
from regrow.data.corpus.source import Source
from regrow.data.corpus.split import Split, files_with_split, held_out_of, sources_of, with_split
from regrow.model.hub.origin import untrained_layers
from regrow.model.logits import Logits
from regrow.model.objective import IGNORED
from regrow.tasks.language.config import SCHEMA, LanguageConfig, TextSection
from regrow.tasks.language.data import Sequences, Targets, generated_corpus, text_corpus, trained_bpe
from regrow.tasks.language.model import chain_of, example, trained_model, transformer
from regrow.tasks.language.predict import predict, render
from regrow.tasks.language.pretrained import Pretrained, load_pretrained, source_run
from regrow.tasks.language.tokenizer import ByteTokenizer, Tokenizer, holds_tokenizer, named_tokenizer, stored_tokenizer
from regrow.tasks.spec import Files, Serving, TaskSpec

_BPE_SIZE = 8192
_MOST_HELD_OUT = 1_000_000
_TOKENS_SHOWN = 80


def make(config: LanguageConfig, files: Files) -> Task:
    run = None if files else source_run(config)
    pretrained = load_pretrained(config, files, run)
    return with_split(partial(_task, config, files, pretrained), files_with_split(run) if run else files)


def _task(config: LanguageConfig, files: Files, pretrained: Pretrained | None, split: Split) -> Task:
    tokenizer, train, val = _data(config, files, split, pretrained.tokenizer if pretrained else None)
    if pretrained:
        model, blocks, dense = pretrained.model, pretrained.blocks, pretrained.dense
    else:
        model = transformer(config.model, tokenizer.size)
        blocks, dense = chain_of(model, config.model.vocab_chunks), ("embedding", "head")
    return Task(
        model=model,
        train=train,
        val=val,
        loss=_loss,
        teacher_loss=_teacher_loss,
        count=_count,
        metrics=_metrics,
        blocks=blocks,
        from_scratch=not pretrained,
        untrained=untrained_layers(model),
        dense=dense,
        unit="tokens",
        score="loss",
        derive=_report,
        decode=partial(_decode, tokenizer),
        files={**(pretrained.files if pretrained else {}), **tokenizer.files},
        check_blocks=False,  # the last block leaves the logits to the loss, which computes them in chunks
    )


def _data(
    config: LanguageConfig, files: Files, split: Split, given: Tokenizer | None
) -> tuple[Tokenizer, Sequences, Sequences | None]:
    data, context = config.data, config.model.context
    sequences = partial(Sequences, context=context, lead_in=data.lead_in)
    val = None
    if data.generated:
        tokenizer = given or stored_tokenizer(files, data.vocab_size)
        label, corpus = "data.generated", generated_corpus(data.generated, tokenizer)
    else:
        sources = sources_of(data, data.text_key, data.holdout, split, progress=config.log.progress)
        # Nothing is learnt to make bytes, so their end can be held out once they are tokens.
        named = data.tokenizer != "bytes" or holds_tokenizer(files)
        if split is Split.APART and (not isinstance(given, ByteTokenizer) if given else named):
            sources = sources.with_end_held_out(data.holdout)
        label, tokenizer = sources.train.label, given or _tokenizer(data, sources.train, files)
        if sources.val:
            val_corpus = text_corpus(sources.val, tokenizer)
            val = sequences(val_corpus, range(1, len(val_corpus["tokens"])))
        corpus = text_corpus(sources.train, tokenizer)

    span = range(1, len(corpus["tokens"]))
    if held_out := 0 if val else held_out_of(len(span), data.holdout, _MOST_HELD_OUT):
        span, val = span[:-held_out], sequences(corpus, span[-held_out:])
    if len(span) < context:
        besides = f" besides the {held_out:,} held out" if held_out else ""
        raise InputError(
            f"{label} has {len(span):,} tokens to train on{besides}, fewer than one sequence of model.context "
            f"{context}; give more text or a shorter context"
        )
    return tokenizer, sequences(corpus, span, seed=config.seed), val


def _tokenizer(data: TextSection, source: Source, files: Files) -> Tokenizer:
    if holds_tokenizer(files) or data.tokenizer == "bytes":
        return stored_tokenizer(files, data.vocab_size)
    if data.tokenizer == "bpe":
        return trained_bpe(source, data.vocab_size or _BPE_SIZE)
    return named_tokenizer(data.tokenizer)


def _loss(logits: Logits, targets: Targets) -> Tensor:
    return logits.cross_entropy(targets.tokens)


def _teacher_loss(logits: Logits, taught: Logits, targets: Targets, temperature: float) -> Tensor:
    return logits.divergence(taught, targets.tokens, temperature)


def _count(targets: Targets) -> Tensor:
    return (targets.tokens != IGNORED).sum()


def _metrics(logits: Logits, targets: Targets) -> dict[str, tuple[Number, Number]]:
    count = _count(targets)
    return {
        "accuracy": ((logits.argmax() == targets.tokens).sum(), count),
        "bytes_per_token": (targets.bytes.sum(), count),
    }


def _report(means: dict[str, float]) -> dict[str, float]:
    report = dict(means)
    bytes_per_token = report.pop("bytes_per_token", None)
    loss = report.get("loss", math.nan)
    report["perplexity"] = math.inf if loss > 700 else math.exp(loss)
    if bytes_per_token:
        report["bits_per_byte"] = loss / math.log(2) / bytes_per_token
    return report


def _decode(tokenizer: Tokenizer, logits: Logits, targets: Targets) -> dict[str, str]:
    """The end of the first sequence, where predictions have the most context."""
    counted = targets.tokens[0] != IGNORED
    rows = {"prediction": logits.argmax()[0], "target": targets.tokens[0]}
    return {name: tokenizer.decode(row[counted][-_TOKENS_SHOWN:].tolist()) for name, row in rows.items()}


SPEC = TaskSpec(SCHEMA, make, Serving(trained_model, example, predict, render), files_with_split)
