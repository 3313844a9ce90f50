"""The commands. Each imports its job only when it runs, so that help and mistakes do not wait for PyTorch."""

from pathlib import Path
from typing import Any

import click

from regrow.base.errors import RegrowError
from regrow.cli.flags import SettingsCommand
from regrow.cli.output import as_csv, as_json, as_table, comparison, printable, score_rows
from regrow.parallel.launchers import find_launcher

_PATH = click.Path(path_type=Path, readable=False)
_JSON = click.option("--json", is_flag=True, help="Print the result as JSON.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RegrowError as error:
            click.echo(f"regrow: {printable(str(error))}", err=True)
            ctx.exit(error.exit_status)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
@click.version_option(package_name="regrow", message="regrow %(version)s")
def main() -> None:
    """Train truly sparse networks, with the same bits on any layout.

    Start with `regrow train digits-rigl`.

    Exit status: 0 done, 2 bad input, 75 interrupted and saved, 1 anything else.
    """


@main.command(cls=SettingsCommand, options_metavar="[OPTIONS] [--section.key VALUE]...")
@click.argument("recipe")
@click.option("--stop-at", type=int, metavar="STEP", help="Save and stop after this many steps.")
@click.option(
    "--from",
    "from_checkpoint",
    type=_PATH,
    metavar="CHECKPOINT",
    help="Start a new run from this checkpoint's step, weights and optimiser state. The recipe may differ.",
)
def train(recipe: str, stop_at: int | None, from_checkpoint: Path | None, overrides: dict[str, Any]) -> None:
    """Train a recipe, or resume its run.

    RECIPE is a built-in name or a YAML file. The result is printed as JSON.
    """
    from regrow.jobs.train import train

    _show(as_json(train(recipe, overrides, stop_at=stop_at, from_checkpoint=from_checkpoint)))


@main.command()
def recipes() -> None:
    """List the built-in recipes."""
    from regrow.jobs.recipes import summaries

    _show(as_table(list(summaries().items())))


@main.command(cls=SettingsCommand, options_metavar="[OPTIONS] [--section.key VALUE]...")
@click.argument("recipe")
@_JSON
def plan(recipe: str, json: bool, overrides: dict[str, Any]) -> None:
    """Show what a run would do, without training.

    Prints the batch arithmetic, the stage split, the memory and the resolved config of RECIPE.
    """
    from regrow.cli.plan_view import render
    from regrow.jobs.plan import plan

    result = plan(recipe, overrides)
    _show(as_json(result) if json else render(result))


@main.command(
    "eval",
    cls=SettingsCommand,
    sections=("compute", "layout", "eval", "data", "log"),
    options_metavar="[OPTIONS] [--section.key VALUE]...",
)
@click.argument("path", type=_PATH)
@_JSON
@click.option("--csv", is_flag=True, help="Print the result as CSV.")
@click.option("--trust-code", is_flag=True, help="Import the Python code that a checkpoint names.")
def evaluate(path: Path, json: bool, csv: bool, trust_code: bool, overrides: dict[str, Any]) -> None:
    """Score checkpoints on the validation data.

    PATH is a checkpoint, a run, or a folder of runs.
    """
    if json and csv:
        raise click.UsageError("Give --json or --csv, not both.")
    from regrow.jobs.evaluate import evaluate

    result = evaluate(path, overrides, trust_code=trust_code)
    _show(as_json(result) if json else (as_csv if csv else as_table)(score_rows(result["results"])))


@main.command()
@click.argument("first", type=_PATH)
@click.argument("second", type=_PATH)
@_JSON
def compare(first: Path, second: Path, json: bool) -> None:
    """Find where two runs part, and the likely cause.

    Exits with 0 if they agree and 1 if they differ.
    """
    from regrow.jobs.compare import compare

    result = compare(first, second)
    _show(as_json(result) if json else comparison(result))
    click.get_current_context().exit(0 if result["same"] else 1)


@main.command()
@click.argument("path", type=_PATH)
@click.option("--format", type=click.Choice(["safetensors"]), default="safetensors", help="One dense state dict.")
@click.option("--to", required=True, metavar="DEST", help="A file, or a folder to put model.safetensors in.")
def export(path: Path, format: str, to: str) -> None:
    """Write weights that plain PyTorch loads.

    PATH is a checkpoint, or a run, which means its last checkpoint.
    """
    from regrow.jobs.export import export

    _show(str(export(path, to, format=format)))


@main.command(context_settings={"show_default": True})
@click.argument("path", type=_PATH)
@click.argument("inputs", nargs=-1, metavar="PROMPT...")
@click.option("--max-tokens", default=200, help="The longest continuation.")
@click.option("--temperature", default=0.8, help="0 takes the likeliest token; more draws more freely.")
@click.option("--top-k", type=int, help="Draw among this many of the likeliest tokens only.")
@click.option("--seed", default=0, help="Decides the draws.")
@_JSON
def predict(path: Path, inputs: tuple[str, ...], json: bool, **sampling: Any) -> None:
    """Continue prompts with a language model.

    PATH is a checkpoint, or a run, which means its last checkpoint.
    """
    from regrow.jobs.predict import predict

    result = predict(path, inputs, **sampling)
    if json:
        _show(as_json(result))
    else:
        _show("\n\n".join(each["prompt"] + each["text"] for each in result["results"]))
        latency = ", ".join(f"{name} {value:.3g} ms" for name, value in result["latency_ms"].items())
        click.echo(f"Time a token: {latency}", err=True)


def _show(result: str) -> None:
    """Under a launcher every process runs the command, and the first speaks for all."""
    launcher = find_launcher()
    if launcher is None or launcher.rank == 0:
        click.echo(printable(result))
