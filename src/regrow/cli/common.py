"""What several commands share: options, and the way that a result is printed."""

from pathlib import Path

import click

from regrow.base.wording import printable
from regrow.distributed.launch.launchers import find_launcher

PATH = click.Path(path_type=Path, readable=False)
JSON = click.option("--json", is_flag=True, help="Print the result as JSON.")
BEST = click.option("--best", is_flag=True, help="Take the checkpoint with the run's best score.")
TRUST = click.option("--trust-code", is_flag=True, help="Import the Python code that a checkpoint names.")


def show(result: str) -> None:
    """Under a launcher every process runs the command, and only rank 0 prints."""
    launcher = find_launcher()
    if launcher is None or launcher.rank == 0:
        click.echo(printable(result))
