"""The `predict` command, whose options depend on the task."""

from pathlib import Path
from typing import Any

import click

from regrow.cli.common import JSON, PATH, show
from regrow.cli.output import as_json


@click.command()
@click.argument("path", type=PATH)
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@click.option("--max-tokens", type=int, help="language: the longest continuation, by default 200.")
@click.option("--temperature", type=float, help="language: 0 takes the likeliest token; by default 0.8.")
@click.option("--top-k", type=int, help="language: draw among this many of the likeliest tokens only.")
@click.option("--seed", type=int, help="language: decides the draws.")
@JSON
def predict(path: Path, inputs: tuple[str, ...], json: bool, **options: Any) -> None:
    """Run a trained model on new inputs, and report its speed.

    PATH is a checkpoint, or a run, which means its last checkpoint. Its task decides what an INPUT is:

    \b
      language       a prompt to continue
    """
    from regrow.cli.predict_view import render, speed
    from regrow.jobs.predict import start_predicting
    from regrow.tasks.latency import Stopwatch

    stopwatch = Stopwatch()
    task, results = start_predicting(path, inputs, options, stopwatch)
    if json:
        show(as_json({"results": list(results), **stopwatch.report()}))
    else:
        for text in render(task, results):
            show(text)
        click.echo(speed(stopwatch.report()), err=True)
