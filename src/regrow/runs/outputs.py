"""The files that `--to` names. Each kind starts in a way of its own, so that regrow replaces only what it wrote."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from regrow.runs.durable import atomically, write_tensors, write_text

PRODUCER = "regrow"

_STARTS = (
    rb'.{8}\{"__metadata__":\{[^}]*"producer":"regrow"',  # safetensors
    rb"\x08.\x12\x06regrow",  # ONNX: ir_version, then producer_name
    rb'\s*<!doctype html>.*<meta name="generator" content="regrow ',  # a report
    rb'\{\s+"results": \[\s+\{\s+"checkpoint": "[^\n]*",\s+"step": \d+,\s+"epoch": ',  # eval's scores
    rb"\{ \t \t\r?\n",  # answers
)
_START = re.compile(b"|".join(_STARTS), re.DOTALL)


def is_output(file: Path) -> bool:
    """Whether regrow wrote this file for a `--to`."""
    with file.open("rb") as opened:
        return bool(_START.match(opened.read(8192)))


def save_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomically(file) as partial:
        write_tensors(partial, tensors, {"producer": PRODUCER})


def save_answers(file: Path, answers: Mapping[str, str]) -> None:
    """SQuAD's official predictions file. Any key in it would count as a question, so its mark is white space."""
    write_text(file, "{ \t \t" + json.dumps(answers, indent=2).removeprefix("{") + "\n")
