"""The `predict` command, whose options depend on the task."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from regrow.cli.common import BEST, JSON, PATH, show
from regrow.cli.output import as_json


@click.command()
@click.argument("path", type=PATH)
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option(
    "--top-k",
    type=int,
    help="image, text: the classes to list, by default 5. language: draw among this many of the likeliest tokens only.",
)
@click.option(
    "--confusion",
    is_flag=True,
    default=None,
    help="text: count what each class is taken for, in tables with labels or else in the run's validation data.",
)
@click.option("--max-tokens", type=int, help="language: the longest continuation, by default 200.")
@click.option("--temperature", type=float, help="language: 0 takes the likeliest token; by default 0.8.")
@click.option("--seed", type=int, help="language: decides the draws.")
@click.option("--context", metavar="TEXT|FILE", help="squad: what the questions are about.")
@click.option("--no-answer-threshold", type=float, help="squad: in place of data.no_answer_threshold.")
@click.option(
    "--batch", type=int, help="text, squad, bert-pretrain: inputs in one request; by default 8, and 1 from stdin."
)
@click.option(
    "--output",
    type=click.Choice(["embedding", "encoder"]),
    help="squad, bert-pretrain: give each token's vector after this part of the model.",
)
@click.option(
    "--to",
    type=PATH,
    metavar="FILE",
    help="squad, bert-pretrain: also write SQuAD's official predictions file, or the vectors as safetensors.",
)
@click.option("--compute.device", "device", metavar="DEVICE", help="auto, cpu or cuda.")
@click.option(
    "--layout.host_embedding",
    "host_embedding",
    type=bool,
    is_flag=False,
    flag_value=True,
    help="On a GPU, keep the embedding tables in host memory.",
)
@BEST
@JSON
def predict(path: Path, inputs: tuple[str, ...], best: bool, json: bool, **options: Any) -> None:
    """Run a trained model on new inputs, and report its speed.

    PATH is a checkpoint; a run, which means its last checkpoint; or the hub name or folder of a transformers model
    that answers questions. Its task decides what an INPUT is:

    \b
      image          an image file
      text           a text to label, two with a tab between them, or a table
      language       a prompt to continue
      squad          a question about --context, or a file of questions
      bert-pretrain  a text to turn into vectors

    With `-` as the only INPUT, each line of stdin is one, and is answered as soon as it comes.
    """
    from regrow.jobs.predict import predicting
    from regrow.tasks.requests import Stopwatch

    stopwatch, streaming = Stopwatch(), inputs == ("-",)
    given, stream = (_lines_of_stdin(), sys.stdin) if streaming else (inputs, None)
    with predicting(path, given, options, stopwatch, best=best, stream=stream) as (serving, results):
        if json and not streaming:
            show(as_json({"results": list(map(_plain, results)), **stopwatch.report()}))
            return
        for text in (as_json(_plain(each), indent=None) for each in results) if json else serving.render(results):
            show(text)
    report = stopwatch.report()
    latency = ", ".join(f"{name} {value:,.2f}" for name, value in report.pop("latency_ms").items())
    rates = ", ".join(f"{value:,.1f} {name.replace('_', ' ')}" for name, value in report.items())
    click.echo(f"{rates}. Latency in ms: {latency}", err=True)


def _plain(result: dict[str, Any]) -> dict[str, Any]:
    """The result with lists in place of tensors."""
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in result.items()}


def _lines_of_stdin() -> Iterator[str]:
    from regrow.data.formats.text import decoded, lines_of

    content: Any = sys.stdin.buffer
    with decoded(content if isinstance(content, io.BufferedReader) else io.BufferedReader(content), "stdin") as stream:
        yield from (line for _, line in lines_of(stream, "stdin"))
