"""`regrow predict` for the task `squad`: answering questions."""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.wording import listed
from regrow.data.formats.text import encodable, whole_text
from regrow.data.paths import existing
from regrow.model.hub.bert import ANSWERING, origin_of
from regrow.model.hub.origin import untrained_layers
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.outputs import destination, save_answers, save_tensors
from regrow.tasks.encoder import check_output, model_and_tokenizer, run, saving, vectors_line, vectors_of
from regrow.tasks.requests import Stopwatch, in_requests, request_size
from regrow.tasks.spec import Result
from regrow.tasks.squad.answers import Decoder, decoder_for
from regrow.tasks.squad.config import SquadConfig
from regrow.tasks.squad.model import trained_to_decline
from regrow.tasks.squad.questions import Question, has_unanswerable, parse_questions, questions_in, read_questions
from regrow.tasks.squad.windows import Cutter, Window

_MOST_ROWS = 32  # in one forward pass, so that a whole book as the context still fits in memory
# What is taken for a mistyped file and not for a text: one word with any suffix, or a few with a data file's.
_FILE_NAME = re.compile(r"[\w~./-]+\.[a-z]\w{1,4}|(\S+ ){0,3}\S+\.(txt|md|json|jsonl|ndjson|gz)", re.IGNORECASE)


def predict(
    checkpoint: Checkpoint | None,
    config: SquadConfig,
    inputs: Iterable[Any],
    stopwatch: Stopwatch,
    *,
    context: str | os.PathLike[str] | None = None,
    no_answer_threshold: float | None = None,
    batch: int | None = None,
    output: str | None = None,
    to: Path | None = None,
) -> Iterator[Result]:
    """An input is a question about `context`, a file of questions, or one record, as a mapping or as JSON."""
    to = to and destination(to, ".safetensors" if output else ".json")
    size = request_size(batch, inputs)
    check_output(output)
    if no_answer_threshold is not None and math.isnan(no_answer_threshold):
        raise InputError("no_answer_threshold is nan; give a number, or inf to answer every question")
    questions: Iterable[Question] = _numbered(inputs, _context_text(context), distinct=to is not None)
    if isinstance(inputs, Sequence):
        questions = list(questions)

    model, tokenizer = model_and_tokenizer(ANSWERING, checkpoint, config)
    if not output and (drawn := untrained_layers(model)):  # vectors never pass through the head
        raise InputError(
            f"{config.model.pretrained} has no weights for {listed(drawn)}, so its answers would be random; "
            "fine-tune it as model.pretrained and give the run"
        )
    declines = trained_to_decline(model, origin_of(config.model, checkpoint.files if checkpoint else {}))
    if declines is None:
        declines = isinstance(questions, list) and has_unanswerable(questions)
    decoder = decoder_for(config.data, version_2=declines)
    if no_answer_threshold is not None:
        decoder = replace(decoder, threshold=no_answer_threshold)

    cutter = Cutter(tokenizer, model, config.data)
    serve = partial(_vectors, model, cutter, output) if output else partial(_answers, model, cutter, decoder)
    serve([Question("", "?", ".")])  # the first call builds the kernels' plans, which is part of loading
    served = in_requests(serve, questions, size, lambda each: len(each.text + each.context), stopwatch, "questions")
    results = chain.from_iterable(served)
    return saving(results, to, "vectors", save_tensors) if output else saving(results, to, "answer", save_answers)


def render(results: Iterable[Result]) -> Iterator[str]:
    """An answer takes one line, whatever the context's own lines, so that line n answers question n."""
    for result in results:
        yield vectors_line(result) if "vectors" in result else " ".join(result["answer"].split()) or "(no answer)"


def takes_pretrained(architecture: str, options: Collection[str]) -> bool:
    return architecture.endswith("ForQuestionAnswering")


@torch.no_grad()
def _answers(model: Any, cutter: Cutter, decoder: Decoder, questions: list[Question]) -> list[list[Result]]:
    """One result for each question."""
    cut = cutter.cut(questions)
    outputs = (run(model, model, inputs) for inputs in _inputs(cutter, cut))
    rows = chain.from_iterable(zip(output.start_logits, output.end_logits, strict=True) for output in outputs)
    results = []
    for question, windows in zip(questions, cut, strict=True):
        text, start, end, score = decoder.answer(windows, *zip(*islice(rows, len(windows)), strict=True))
        found = {"answer": text, "start": start, "end": end, "score": score}
        results.append([{"id": question.id, "question": question.text} | found])
    return results


def _vectors(model: Any, cutter: Cutter, output: str, questions: list[Question]) -> list[list[Result]]:
    """For each question, a result for each of its windows."""
    cut = cutter.cut(questions)
    rows = (row for inputs in _inputs(cutter, cut) for row in vectors_of(model, cutter.tokenizer, inputs, output))
    return [
        [{"id": question.id, "window": number} | next(rows) for number in range(len(windows))]
        for question, windows in zip(questions, cut, strict=True)
    ]


def _inputs(cutter: Cutter, cut: Sequence[Sequence[Window]]) -> Iterator[dict[str, Tensor]]:
    windows = chain.from_iterable(cut)
    while some := list(islice(windows, _MOST_ROWS)):
        yield cutter.inputs(some)


def _context_text(context: str | os.PathLike[str] | None) -> str | None:
    if context is None:
        return None
    if path := existing(context):
        text = whole_text(path)
    elif isinstance(context, str) and not (_FILE_NAME.fullmatch(context) or os.path.lexists(context)):
        text = encodable(context)
    else:
        raise InputError(f"the context {context} does not exist; give a text file, or the text itself")
    if not text.strip():
        raise InputError(f"the context {str(context)!r} is empty; give the text that the questions are about")
    return text


def _numbered(inputs: Iterable[Any], context: str | None, *, distinct: bool) -> Iterator[Question]:
    """A question without an id goes by its number, from 0."""
    seen = set()
    each_inputs = (_questions_of(given, context, number) for number, given in enumerate(inputs, 1))
    for number, question in enumerate(chain.from_iterable(each_inputs)):
        question = replace(question, id=question.id or str(number))
        if distinct:
            if question.id in seen:
                raise InputError(f"{question.place} has the id of an earlier question; --to needs each id once")
            seen.add(question.id)
        yield question


def _questions_of(given: Any, context: str | None, number: int) -> list[Question]:
    if isinstance(given, Mapping):
        return list(questions_in(dict(given), context, f"input {number}"))
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"input {number} is a {type(given).__name__}; give a question, a file or a mapping")
    if isinstance(given, str) and given.lstrip().startswith("{"):
        return parse_questions(given, "the input", context, first_line=number)
    if path := existing(given):
        return read_questions([path], context)
    if context is None or not isinstance(given, str) or _FILE_NAME.fullmatch(given):
        hint = "give what it asks about with --context" if context is None else "end it with a question mark"
        raise InputError(f"there is no file {str(given)!r:.100}; if it is a question, {hint}")
    return [Question("", encodable(given).strip(), context, place=f"input {number}")]
