"""From a config to the task `squad`: its model, data, loss and scores."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.numbers import Number
from regrow.base.task import Task
from regrow.model.hub.bert import ANSWERING, dense_layers, load_model, load_tokenizer, origin_of
from regrow.model.hub.bert_blocks import real_rows
from regrow.model.hub.origin import files_of, untrained_layers
from regrow.model.teacher import soft_loss
from regrow.tasks.encoder import example
from regrow.tasks.spec import Files, Serving, TaskSpec
from regrow.tasks.squad.answers import Decoder, decoder_for, exact_match_and_f1
from regrow.tasks.squad.config import SCHEMA, QuestionsSection, SquadConfig
from regrow.tasks.squad.data import Targets, data_sets
from regrow.tasks.squad.model import SIDES, VERSION_2, Logits, blocks_of, trained_model, trained_to_decline
from regrow.tasks.squad.predict import predict, render, takes_pretrained
from regrow.tasks.squad.questions import has_unanswerable
from regrow.tasks.squad.windows import Cutter

_BY_NAME = "held-out-by-name"
"""An empty file in every checkpoint but those of version 0.1, whose runs keep the training files that they had."""


def make(config: SquadConfig, files: Files) -> Task:
    if not (config.data.path or config.data.val_path):
        raise InputError(
            "the task squad has no questions; give data.path to train on, such as train-v1.1.json, and data.val_path "
            "to score, such as dev-v1.1.json. Both are at https://rajpurkar.github.io/SQuAD-explorer"
        )
    origin = origin_of(config.model, files)
    tokenizer = load_tokenizer(config.data.tokenizer, origin)
    model = load_model(ANSWERING, config.model, origin, tokenizer, config.sparsity)
    files = dict(files) if origin and origin.is_stored else files_of(model, tokenizer) | {_BY_NAME: b""}
    train, val = data_sets(config.data, Cutter(tokenizer, model, config.data), by_name=_BY_NAME in files)

    scored_as_2 = val is not None and has_unanswerable(val.questions)
    declines = trained_to_decline(model, origin)
    if declines or (declines is None and scored_as_2):
        files[VERSION_2] = b""
    files = ChainMap(files, {} if train is None else train.records)
    decoder = partial(_decoder, config.data, files)
    return Task(
        model=model,
        train=train,
        val=val,
        loss=_loss,
        count=_count,
        metrics=partial(_metrics, decoder, version_2=scored_as_2),
        blocks=blocks_of(model),
        teacher_loss=_teacher_loss,
        features=real_rows,
        from_scratch=not config.model.pretrained,
        untrained=untrained_layers(model),
        dense=dense_layers(model),
        score="f1",
        decode=partial(_sample, decoder),
        files=files,
    )


def _decoder(section: QuestionsSection, files: Files) -> Decoder:
    """Made when it is needed: only by then is it known whether this job trains, and on what."""
    return decoder_for(section, version_2=VERSION_2 in files)


def _loss(logits: Logits, targets: Targets) -> Tensor:
    """Padding is no candidate, so a window's loss does not depend on the others in its micro-batch."""
    starts, ends = (logits[side].masked_fill(targets.padding, -math.inf) for side in SIDES)
    return (F.cross_entropy(starts, targets.spans[:, 0]) + F.cross_entropy(ends, targets.spans[:, 1])) / 2


def _teacher_loss(logits: Logits, teacher: Logits, targets: Targets, temperature: float) -> Tensor:
    pairs = ([each[side].masked_fill(targets.padding, -math.inf) for each in (logits, teacher)] for side in SIDES)
    starts, ends = (soft_loss(ours, theirs, temperature) for ours, theirs in pairs)
    return (starts + ends) / 2


def _count(targets: Targets) -> int:
    return len(targets.spans)


def _metrics(
    decoder: Callable[[], Decoder], logits: Logits, targets: Targets, version_2: bool
) -> dict[str, tuple[Number, Number]]:
    if not targets.items.are_questions:
        return {}
    found = defaultdict(list)
    for windows, rows in targets.items.with_rows(*(logits[side] for side in SIDES)):
        golds = [gold.text for gold in windows[0].question.answers or ()]
        exact, f1 = exact_match_and_f1(decoder().answer(windows, *rows).text, golds, version_2=version_2)
        scores = {"exact_match": exact, "f1": f1}
        if version_2:
            scores |= {f"{'has' if golds else 'no'}_answer_{name}": score for name, score in scores.items()}
        for name, score in scores.items():
            found[name].append(100 * score)
    return {name: (sum(scores), len(scores)) for name, scores in found.items()}


def _sample(decoder: Callable[[], Decoder], logits: Logits, targets: Targets) -> dict[str, str]:
    windows, rows = next(targets.items.with_rows(*(logits[side] for side in SIDES)))
    window, (first, last) = windows[0], windows[0].label()
    target = window.question.context[slice(*window.characters(first, last))] if first else ""
    return {"prediction": decoder().answer(windows, *rows).text, "target": target}


_SERVING = Serving(trained_model, example, predict, render, takes_pretrained)
SPEC = TaskSpec(SCHEMA, make, _SERVING, fine_tuning={"base": "squad-base"})
