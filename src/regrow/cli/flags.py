"""Commands that take any setting as a flag, `--section.key VALUE`, beside options of their own."""

import difflib
import re
from collections.abc import Collection
from typing import Any

import click

from regrow.base.errors import InputError
from regrow.config.yaml_reader import Bare, parse

# A quoted text where a value can start, or any one character.
_TOKEN = re.compile(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|.""", re.DOTALL)


class SettingsCommand(click.Command):
    """Hands the flags to its callback as `overrides`. `sections` limits them, and by default they are all allowed."""

    def __init__(self, *args: Any, sections: Collection[str] | None = None, **kwargs: Any) -> None:
        kwargs["options_metavar"] = "[OPTIONS] [--section.key VALUE]..."
        super().__init__(*args, **kwargs)
        self.sections = sections

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = [name for param in self.get_params(ctx) for name in param.opts if name.startswith("--")]
        others, overrides = split_flags(args, own)
        left = super().parse_args(ctx, others)
        for key in overrides:
            if self.sections is not None and key.partition(".")[0] not in self.sections:
                allowed = ", ".join(self.sections)
                raise InputError(f"--{key}: {self.name} takes settings of these sections only: {allowed}")
        ctx.params["overrides"] = overrides
        return left

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from regrow.cli.reference import chapters

        for chapter in chapters():
            if self.sections is None or chapter.section in self.sections:
                with formatter.section(chapter.title):
                    formatter.write_dl([(f"--{row.key}", row.sentences()) for row in chapter.rows])


class PruneCommand(SettingsCommand):
    """Reads `--density A B` and `--density A,B` as `--density A --density B`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            is_value = spread[-1:] == ["--density"]
            if (is_value or spread[-2:-1] == ["--density"]) and re.fullmatch(
                r"[\d.][\d.eE-]*(,[\d.]*\.[\d.eE-]*)*,?", word
            ):
                spread = spread[: -1 if is_value else None]
                spread += [part for value in word.strip(",").split(",") for part in ("--density", value)]
            else:
                spread.append(word)
        return super().parse_args(ctx, spread)


def split_flags(args: list[str], own: Collection[str]) -> tuple[list[str], dict[str, Any]]:
    """The arguments that are the command's own, and the settings among the rest. A flag with no value is a switch."""
    others: list[str] = []
    overrides: dict[str, Any] = {}
    waiting = list(args)
    while waiting and waiting[0] != "--":
        word = waiting.pop(0)
        flag, equals, value = word.partition("=")
        # A near miss of an option is left to click too, which suggests the right one.
        if not flag.startswith("--") or ("." not in flag and difflib.get_close_matches(flag, own, cutoff=0.85)):
            others.append(word)
            continue
        key = Bare(flag.removeprefix("--"))
        overrides.pop(key, None)  # a repeated flag takes its last value and position
        if not equals and (not waiting or waiting[0].startswith("--")):
            overrides[key] = True
            continue
        value = value if equals else waiting.pop(0)
        if not value.strip():  # most likely a shell variable that is not set
            raise InputError(f"{flag}: the value is empty; give one, or null to unset it")
        overrides[key] = Bare(value)
    return others + waiting, overrides


def read_vary(options: Collection[str]) -> dict[str, list[Any]]:
    """The values of each `--vary KEY=A,B,C`, as the flag `--KEY` would get them."""
    vary: dict[str, list[Any]] = {}
    for option in options:
        key, equals, values = (part.strip() for part in option.partition("="))
        if not (key and equals):
            raise InputError(f"--vary {option}: write KEY=A,B,C, such as seed=0,1,2")
        if key in vary:
            raise InputError(f"{key} is varied twice; give all its values in one --vary")
        vary[Bare(key)] = _split_values(values, f"--vary {key}")
    return vary


def _split_values(text: str, source: str) -> list[Any]:
    """At the commas outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    if depth:
        raise InputError(f"{source}: the brackets do not match; close them, or put quotes around text that holds any")
    typed = [Bare(value.strip()) for value in values]
    if not all(typed):
        raise InputError(f"{source}: a value is empty; write {source}=A,B,C, with null to unset it")
    return [parse(value, source) if value.startswith(("'", '"')) else value for value in typed]
