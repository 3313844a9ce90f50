"""`regrow predict` for the task `text`: labelling texts, and the confusion table."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from regrow.base.errors import InputError
from regrow.base.wording import as_table, printable
from regrow.data.formats.tables import TABLE_SUFFIXES
from regrow.data.formats.text import whole_text
from regrow.data.paths import existing, has_suffix
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.encoder import model_and_tokenizer, run
from regrow.tasks.requests import Stopwatch, in_requests, request_size
from regrow.tasks.spec import Result
from regrow.tasks.text.columns import Example, read_examples
from regrow.tasks.text.config import TableSection, TextConfig
from regrow.tasks.text.data import Encoder, Tables, require_texts
from regrow.tasks.text.labels import Labels
from regrow.tasks.text.model import CLASSIFYING

_MOST_COLUMNS = 10
Input = tuple[str, ...]


def predict(
    checkpoint: Checkpoint,
    config: TextConfig,
    inputs: Iterable[Any],
    stopwatch: Stopwatch,
    *,
    top_k: int = 5,
    batch: int | None = None,
    confusion: bool = False,
) -> Iterator[Result]:
    """An input is a text, a pair of texts, a table, or a `.txt` file with an input on each line.

    With `confusion` the inputs are tables with labels, by default the run's validation data, and there is one result.
    """
    if top_k < 1:
        raise InputError(f"top_k is {top_k}; give 1 or more")
    size = request_size(batch, inputs)
    model, tokenizer = model_and_tokenizer(CLASSIFYING, checkpoint, config)
    labels, encoder = Labels.of_model(model.config), Encoder(tokenizer, model, config.data.length)
    count, by_number = encoder.texts_per_input, model.config.labels_are_numbers
    serve = partial(_results, model, encoder, labels, top_k)
    serve([(".",) * count])  # the first call builds the kernels' plans, which is part of loading
    served = partial(in_requests, serve, size=size, length=lambda texts: sum(map(len, texts)))
    if not confusion:
        texts = (each for given in inputs for each in _inputs_in(given, config.data, labels, count))
        return served(list(texts) if isinstance(inputs, Sequence) else texts, stopwatch=stopwatch, unit="texts")

    if labels.problem != "classes":
        raise InputError(f"a confusion table needs one class for each text, and this model is for {labels.problem}")
    examples = _labelled(inputs, config.data, labels.index_of() if by_number else labels.names)
    require_texts(examples, count)
    actual = (labels.names[at] for at in labels.targets(examples, by_number=by_number).tolist())
    results = served([example.texts for example in examples], stopwatch=stopwatch, unit="texts")
    table: dict[str, Counter[str]] = {name: Counter() for name in labels.names}
    for name, result in zip(actual, results, strict=True):
        table[name][result["label"]] += 1
    return iter([{"confusion": {name: dict(row.most_common()) for name, row in table.items()}}])


def render(results: Iterable[Result]) -> Iterator[str]:
    """A result takes one line, whatever the text's own lines."""
    for result in results:
        if "confusion" in result:
            yield _confusion_table(result["confusion"])
            continue
        given = result["input"] if isinstance(result["input"], str) else " | ".join(result["input"])
        ranked = ", ".join(f"{each['label']} {each['probability']:.1%}" for each in result["top"])
        yield printable(" ".join(f"{given}: {ranked or format(result['label'], '.4g')}".split()))


def _confusion_table(table: Mapping[str, Mapping[str, int]]) -> str:
    """Many classes would make a square too wide to read, so each row then lists its mistakes."""
    if len(table) <= _MOST_COLUMNS:
        rows = [[name, *(row.get(chosen, 0) for chosen in table)] for name, row in table.items()]
        return as_table([["actual \\ predicted", *table], *rows])
    rows = [["actual", "texts", "right", "taken for"]]
    for name, row in table.items():
        mistakes = ", ".join(f"{chosen} {count}" for chosen, count in row.items() if chosen != name)
        rows.append([name, sum(row.values()), row.get(name, 0), mistakes])
    return as_table(rows)


@torch.no_grad()
def _results(model: Any, encoder: Encoder, labels: Labels, top_k: int, inputs: list[Input]) -> list[Result]:
    results: list[Result] = []
    for texts, logits in zip(inputs, run(model, model, encoder.padded(encoder.tokens(inputs))).logits, strict=True):
        given = texts[0] if len(texts) == 1 else list(texts)
        if labels.problem == "regression":
            results.append({"input": given, "label": float(logits), "top": []})
            continue
        is_one = labels.problem == "classes"
        shares, order = (
            (logits.softmax(0) if is_one else logits.sigmoid()),
            logits.argsort(descending=True, stable=True),
        )
        top = [{"label": labels.names[at], "probability": float(shares[at])} for at in order[:top_k].tolist()]
        label = top[0]["label"] if is_one else [labels.names[at] for at in order[logits[order] > 0].tolist()]
        results.append({"input": given, "label": label, "top": top})
    return results


def _labelled(inputs: Iterable[Any], section: TableSection, classes: Iterable[str]) -> list[Example]:
    given = list(inputs)
    if not all(isinstance(each, str | os.PathLike) and existing(each) for each in given):
        raise InputError("a confusion table needs labels; give tables that have them, or no input for the run's own")
    paths = tuple(Path(each).expanduser() for each in given)
    tables = Tables(section.model_copy(update={"val_path": paths or section.val_path}), {*classes})
    if not tables.validates:
        raise InputError("this run has no validation data; give a table of texts and labels")
    return tables.val()


def _inputs_in(given: Any, section: TableSection, labels: Labels, count: int) -> list[Input]:
    """A text is taken for a file only if it ends like one, so that `data` is a text wherever the command is run."""
    if isinstance(given, os.PathLike) or (
        isinstance(given, str) and has_suffix(Path(given), (*TABLE_SUFFIXES, ".txt"))
    ):
        if (path := existing(given)) and has_suffix(path, (".txt",)):
            return [_texts_in(line, count) for line in whole_text(path).split("\n") if line.strip()]
        if path:
            examples = read_examples(path, section, labels.names, labelled=False)
            require_texts(examples, count)
            return [example.texts for example in examples]
        if not isinstance(given, str) or " " not in given:
            raise InputError(f"{given} does not exist; give a table, a .txt file, or the text itself")
    return [_texts_in(given, count)]


def _texts_in(given: Any, count: int) -> Input:
    texts = (given.split("\t") if count == 2 else [given]) if isinstance(given, str) else given
    if not (isinstance(texts, list | tuple) and len(texts) == count and all(isinstance(text, str) for text in texts)):
        form = "one text" if count == 1 else "a pair: two texts with a tab between them, or in Python a list of tuples"
        raise InputError(f"the input {given!r:.80} does not fit the model, which takes {form}; give that, or a table")
    return tuple(texts)
