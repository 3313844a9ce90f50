"""From a config to the task `bert-pretrain`: its model, data, two losses and reports."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.numbers import Number
from regrow.base.task import Task
from regrow.data.corpus.source import Source
from regrow.data.corpus.split import Sources, Split, files_with_split, sources_of, with_split
from regrow.model.hub.bert import dense_layers, load_model, load_tokenizer, origin_of
from regrow.model.hub.bert_blocks import encoder_blocks, is_bert, real_rows
from regrow.model.hub.origin import Origin, files_of, untrained_layers
from regrow.tasks.bert_pretrain.config import SCHEMA, PretrainConfig
from regrow.tasks.bert_pretrain.data import Targets, data_sets, holds_text
from regrow.tasks.bert_pretrain.model import KIND, Heads, Predictions
from regrow.tasks.bert_pretrain.predict import predict, takes_pretrained
from regrow.tasks.bert_pretrain.wordpiece import trained_tokenizer
from regrow.tasks.encoder import example, trained_encoder, vectors_line
from regrow.tasks.spec import Files, Serving, TaskSpec

_TRAINED_VOCABULARY = 8192
_TOKENS_SHOWN = 20


def make(config: PretrainConfig, files: Files) -> Task:
    return with_split(partial(_task, config, files), files)


def _task(config: PretrainConfig, files: Files, split: Split) -> Task:
    sources = _sources(config, split)
    origin = origin_of(config.model, files)
    tokenizer = _tokenizer(config, origin, sources.train if sources else None)
    model = load_model(KIND, config.model, origin, tokenizer, config.sparsity)
    _check_fit(model, config.data.length)
    files = files or files_of(model, *([] if tokenizer is None else [tokenizer]))
    train, val = data_sets(config, sources, split, tokenizer, model.config)
    return Task(
        model=model,
        train=train,
        val=val,
        loss=_loss,
        teacher_loss=_teacher_loss,
        features=real_rows,
        count=_count,
        metrics=_metrics,
        blocks=encoder_blocks(model) | {"head": Heads(model, config.model.vocab_chunks)},
        from_scratch=not config.model.pretrained,
        untrained=untrained_layers(model),
        dense=dense_layers(model),
        score="loss",
        decode=partial(_decode, tokenizer),
        files=files,
        check_blocks=False,  # the last block scores only the masked positions, and leaves the logits to the loss
    )


def _sources(config: PretrainConfig, split: Split) -> Sources | None:
    data = config.data
    if data.generated:
        return None
    sources = sources_of(data, data.text_key, data.holdout, split, progress=config.log.progress)
    return sources.with_end_held_out(data.holdout) if split is Split.APART and holds_text(sources.train) else sources


def _tokenizer(config: PretrainConfig, origin: Origin | None, source: Source | None) -> Any:
    """Data that is tokens already can do without one."""
    name, needed = config.data.tokenizer, source is not None and holds_text(source)
    if name or (origin and (needed or origin.companions())):
        return load_tokenizer(name, origin)
    return trained_tokenizer(source, config.model.vocab_size or _TRAINED_VOCABULARY) if source and needed else None


def _check_fit(model: Any, length: int) -> None:
    config = model.config
    if not is_bert(model):
        raise InputError(f"model.pretrained is a {config.model_type} model, and this task trains only BERT encoders")
    if length > config.max_position_embeddings:
        raise InputError(
            f"data.length is {length}, and the model has {config.max_position_embeddings} positions; give a shorter "
            "length, or start from scratch with a larger model.max_position_embeddings"
        )
    if config.type_vocab_size < 2:
        raise InputError(f"model.type_vocab_size is {config.type_vocab_size}, and a pair of texts needs 2")


def _loss(predictions: Predictions, targets: Targets) -> dict[str, Tensor]:
    return {
        "mlm": predictions.tokens.cross_entropy(targets.tokens),
        "nsp": F.cross_entropy(predictions.unrelated, targets.unrelated),
    }


def _teacher_loss(predictions: Predictions, taught: Predictions, targets: Targets, temperature: float) -> Tensor:
    """At the masked positions. The second head learns from its labels alone."""
    return predictions.tokens.divergence(taught.tokens, targets.tokens, temperature)


def _count(targets: Targets) -> dict[str, Number]:
    return {"mlm": len(targets.tokens), "nsp": len(targets.unrelated)}


def _metrics(predictions: Predictions, targets: Targets) -> dict[str, tuple[Number, Number]]:
    return {
        "mlm_accuracy": ((predictions.tokens.argmax() == targets.tokens).sum(), len(targets.tokens)),
        "nsp_accuracy": ((predictions.unrelated.argmax(1) == targets.unrelated).sum(), len(targets.unrelated)),
    }


def _decode(tokenizer: Any, predictions: Predictions, targets: Targets) -> dict[str, str]:
    """The first masked tokens, which are numbers without a tokenizer, and the first sequence's relation."""

    def show(tokens: Tensor, unrelated: Tensor) -> str:
        numbers = tokens[:_TOKENS_SHOWN].tolist()
        pieces = numbers if tokenizer is None else tokenizer.convert_ids_to_tokens(numbers)
        return f"{' '.join(map(str, pieces))} ({'unrelated' if unrelated[0] else 'next'})"

    return {"prediction": show(predictions.tokens.argmax(), predictions.unrelated.argmax(1)), "target": show(*targets)}


_SERVING = Serving(partial(trained_encoder, KIND), example, predict, partial(map, vectors_line), takes_pretrained)
SPEC = TaskSpec(SCHEMA, make, _SERVING, files_with_split)
