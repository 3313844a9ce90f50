"""The commands. Each imports its job only when it runs, so that help and mistakes do not wait for PyTorch."""

from pathlib import Path
from typing import Any

import click

from regrow.base.errors import RegrowError, RunError
from regrow.base.wording import as_csv, as_table, counted, printable
from regrow.cli.common import BEST, JSON, PATH, TRUST, show
from regrow.cli.flags import PruneCommand, SettingsCommand, read_vary
from regrow.cli.output import as_json, comparison, prune_rows, score_rows, sweep_rows
from regrow.cli.predict import predict

CSV = click.option("--csv", is_flag=True, help="Print the result as CSV.")
ACCEPT = click.option("--accept-changes", is_flag=True, help="Resume although the data or your code has changed.")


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


@main.command(cls=SettingsCommand)
@click.argument("recipe")
@click.option("--stop-at", type=int, metavar="STEP", help="Save and stop after this many steps.")
@click.option(
    "--from",
    "from_checkpoint",
    type=PATH,
    metavar="CHECKPOINT",
    help="Start a new run from this checkpoint's step, weights and optimiser state. The recipe may differ.",
)
@ACCEPT
@click.option("--each", type=PATH, metavar="DIR", help="One run for each checkpoint under DIR, as model.pretrained.")
@click.option("--data-only", is_flag=True, help="Run the input pipeline alone, and report its throughput.")
@click.option("--compile-only", is_flag=True, help="Fill the cache of compute.compile, and train nothing.")
def train(recipe: str, overrides: dict[str, Any], **options: Any) -> None:
    """Train a recipe, or resume its run.

    RECIPE is a built-in name or a YAML file. The result is printed as JSON.
    """
    from regrow.jobs.train import train

    show(as_json(train(recipe, overrides, **options)))


@main.command(cls=PruneCommand)
@click.argument("path")
@click.option(
    "--density", type=float, multiple=True, required=True, metavar="D [D ...]", help="The share of weights to keep."
)
@JSON
@BEST
@TRUST
@ACCEPT
def prune(path: str, density: tuple[float, ...], json: bool, overrides: dict[str, Any], **options: Any) -> None:
    """Prune a trained model, or resume its pruning.

    PATH is a run, a checkpoint, or a transformers model, which needs --task and --data.path. Prints each model's
    scores, size and latency, the unpruned one first.
    """
    from regrow.jobs.prune import prune

    result = prune(path, density, overrides, **options)
    show(as_json(result) if json else f"{as_table(prune_rows(result))}\nThe plot is in {result['plot']}.")


@main.command(cls=SettingsCommand)
@click.argument("recipe")
@click.option(
    "--vary", multiple=True, metavar="KEY=A,B,C", help="A setting and the values to try. Repeat it for a grid."
)
@JSON
@CSV
@ACCEPT
def sweep(recipe: str, vary: tuple[str, ...], json: bool, csv: bool, overrides: dict[str, Any], **options: Any) -> None:
    """Train a grid of runs, or resume it.

    Prints each combination's scores, as mean and spread over the seeds. Exits with 1 if a run has failed.
    """
    if json and csv:
        raise click.UsageError("Give --json or --csv, not both.")
    from regrow.jobs.sweep import sweep

    result = sweep(recipe, read_vary(vary), overrides, **options)
    show(as_json(result) if json else (as_csv if csv else as_table)(sweep_rows(result, every_digit=csv)))
    if failed := result["failed"]:
        lines = "".join(f"\n  {each['out']}: {each['error']}" for each in failed)
        raise RunError(f"{counted(len(failed), 'run')} failed, which the same command tries again:{lines}")


@main.command()
def recipes() -> None:
    """List the built-in recipes."""
    from regrow.tasks.recipes import summaries

    show(as_table(list(summaries().items())))


@main.command(cls=SettingsCommand)
@click.argument("recipe")
@JSON
def plan(recipe: str, json: bool, overrides: dict[str, Any]) -> None:
    """Show what a run would do, without training.

    Prints the batch arithmetic, the stage split, the memory and the resolved config of RECIPE.
    """
    from regrow.cli.plan_view import render
    from regrow.jobs.plan import plan

    result = plan(recipe, overrides)
    show(as_json(result) if json else render(result))


@main.command("eval", cls=SettingsCommand)
@click.argument("path")
@JSON
@CSV
@click.option("--to", type=PATH, metavar="FILE", help="Also write the result to this file, as JSON.")
@BEST
@click.option("--pool", type=int, default=1, metavar="N", help="Score this many checkpoints at a time.")
@TRUST
def evaluate(path: str, json: bool, csv: bool, overrides: dict[str, Any], **options: Any) -> None:
    """Score checkpoints on the validation data.

    PATH is a checkpoint, a run, a folder of runs, or a recipe that names pretrained weights.
    """
    if json and csv:
        raise click.UsageError("Give --json or --csv, not both.")
    from regrow.jobs.evaluate import evaluate

    result = evaluate(path, overrides, **options)
    show(as_json(result) if json else (as_csv if csv else as_table)(score_rows(result)))


@main.command(cls=SettingsCommand, sections=("data", "compute"))
@click.argument("run", type=PATH)
@click.option("--last", type=int, metavar="N", help="Average only the newest N checkpoints.")
@click.option("--decay", type=float, metavar="D", help="An exponential average, from the oldest, in place of the mean.")
@click.option("--to", type=PATH, metavar="DEST", help="A new folder. By default one under RUN/averages.")
@TRUST
def average(run: Path, overrides: dict[str, Any], **options: Any) -> None:
    """Average a run's checkpoints into a new one.

    Prints the new checkpoint's folder.
    """
    from regrow.jobs.average import average

    show(str(average(run, overrides, **options)))


@main.command()
@click.argument("first", type=PATH)
@click.argument("second", type=PATH)
@JSON
def compare(first: Path, second: Path, json: bool) -> None:
    """Find where two runs part, and the likely cause.

    Exits with 0 if they agree and 1 if they differ.
    """
    from regrow.jobs.compare import compare

    result = compare(first, second)
    show(as_json(result) if json else comparison(result))
    click.get_current_context().exit(0 if result["same"] else 1)


@main.command()
@click.argument("path", type=PATH)
@click.option(
    "--format",
    type=click.Choice(["sparse", "safetensors", "onnx", "hf"]),
    help="A small sparse folder to ship, one dense state dict (the default), an ONNX file (the default for DEST.onnx), "
    "or a dense folder for transformers.",
)
@click.option("--quantize", type=click.Choice(["int8"]), help="For a sparse folder: smaller, and quicker on a CPU.")
@click.option("--to", required=True, metavar="DEST", help="The file or folder to write.")
@BEST
@TRUST
def export(path: Path, to: str, **options: Any) -> None:
    """Write a model to ship, or one that needs no regrow to run.

    PATH is a checkpoint, or a run, which means its last checkpoint, or with --best its best.
    """
    from regrow.jobs.export import export

    show(str(export(path, to, **options)))


main.add_command(predict)


@main.command()
@click.argument("runs", nargs=-1, required=True, type=PATH, metavar="RUN...")
@click.option("--to", default="report.html", metavar="FILE", help="The page. By default report.html.")
def report(runs: tuple[Path, ...], to: str) -> None:
    """Write one HTML page about runs, finished or not.

    A RUN may also be a folder of runs.
    """
    from regrow.jobs.report import report

    show(str(report(runs, to)))
