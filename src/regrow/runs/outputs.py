"""The file or folder that `--to` names: checking it before the work starts, and writing it.

Each kind of file has a mark in its first bytes, so that regrow replaces only what it wrote.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from regrow.base.errors import InputError
from regrow.runs.durable import PARTIAL, atomically, explaining_failure, sync, write_text
from regrow.runs.folder import is_part_of_a_run
from regrow.runs.tensor_file import write_tensors

PRODUCER = "regrow"

_STARTS = (
    rb'.{8}\{"__metadata__":\{[^}]*"producer":"regrow"',  # safetensors
    rb"\x08.\x12\x06regrow",  # ONNX: ir_version, then producer_name
    rb'\s*<!doctype html>.*<meta name="generator" content="regrow ',  # a report
    rb'\{\s+"results": \[\s+\{\s+"checkpoint": "[^\n]*",\s+"step": \d+,\s+"epoch": ',  # eval's scores
    rb"\{ \t \t\r?\n",  # answers
)
_START = re.compile(b"|".join(_STARTS), re.DOTALL)
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]*")  # not the end of `lr-0.1`
_SYNONYMS = {".htm": ".html"}
# A folder's name may have a dot in it, as `bert.large` does, so only these are taken to ask for a file.
_OF_A_FILE = re.compile(r"\.(safetensors|onnx|pt|pth|bin|ckpt|gguf|h5|npz|pkl|json|csv|html|zip|tar|t?gz)")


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


def destination(to: str | os.PathLike[str], suffix: str, default_stem: str | None = None) -> Path:
    """A file for content of the kind that `suffix` stands for. It is new or empty, or regrow wrote it.

    With a `default_stem`, `to` may be a folder to put the file of that name in, and missing folders are made.
    """
    file = _expanded(to)
    try:
        if default_stem and (file.is_dir() or str(to).endswith(os.sep)):
            file /= default_stem + suffix
        if is_part_of_a_run(file):
            raise InputError(f"{file} is among a run's own files; give another --to")
        if file.exists() and not file.is_file():
            raise InputError(f"{file} is not an ordinary file; give another --to")
        if _SUFFIX.fullmatch(given := file.suffix.lower()) and _SYNONYMS.get(given, given) != suffix:
            better = file.with_suffix(suffix)
            raise InputError(f"--to {file} would hold {suffix[1:]}, not {given[1:]}; give a name such as {better}")
        if file.exists() and file.stat().st_size and not is_output(file):
            raise InputError(f"{file} exists, and is not a file that regrow wrote; move it, or give another --to")
        if file.is_symlink():  # the link is the user's, and stays
            file = file.resolve()
        if default_stem:
            file.parent.mkdir(parents=True, exist_ok=True)
        elif not file.parent.is_dir():
            raise InputError(f"--to {file}: there is no folder {file.parent}; make it first")
        require_writable(file.parent)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}; give another --to") from None
    return file


def folder_destination(to: str | os.PathLike[str]) -> Path:
    """A folder, which need not exist yet. The caller decides whether one that exists will do."""
    folder = _expanded(to)
    try:
        if is_part_of_a_run(folder):
            raise InputError(f"{folder} is among a run's own files; give another --to")
        if _OF_A_FILE.fullmatch(folder.suffix.lower()) and not folder.exists():
            raise InputError(f"--to {folder} would be a folder; give a name that does not end in {folder.suffix}")
        require_writable(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}; give another --to") from None
    return folder


@contextmanager
def filling(folder: Path, last: str = "") -> Iterator[Path]:
    """A scratch folder whose files move to `folder` at the end. An existing one is kept: it may be a git clone.

    The file named `last` is there only once all the others are.
    """
    if not folder.exists():
        with atomically(folder.resolve()) as new:
            new.mkdir()
            yield new
        return
    with explaining_failure(folder), TemporaryDirectory(prefix=PARTIAL, dir=folder) as scratch:
        yield Path(scratch)
        for file in Path(scratch).rglob("*"):
            sync(file)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == last):
            file.replace(folder / file.name)


def empty_folder(to: str | os.PathLike[str]) -> Path:
    """Hidden files, such as a repository's, do not count."""
    folder = folder_destination(to)
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    except FileNotFoundError:
        return folder
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror}; give a new or empty folder") from None
    if names:
        raise InputError(f"{folder} holds files already, such as {names[0]}; give a new or empty folder")
    return folder


def require_writable(folder: Path) -> None:
    """Refuse a folder that could not be written to, or made."""
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not os.access(nearest, os.W_OK):
        raise InputError(f"the folder {nearest} is read-only; allow writing to it, or give a --to elsewhere")


def refuse_if_read(file: str | os.PathLike[str], *inputs: Any) -> None:
    """Refuse a destination that is one of `inputs`, by any of its names or as an open stream."""
    for given in inputs:
        try:
            read = os.fstat(given.fileno()) if hasattr(given, "fileno") else Path(given).expanduser().stat()
            is_same = os.path.samestat(Path(file).expanduser().stat(), read)
        except (OSError, RuntimeError, TypeError, ValueError):  # the file is new, or this is a text or a record
            continue
        if is_same:
            raise InputError(f"--to {file} is also an input, and would be lost; give the name of another file")


def _expanded(to: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(to))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft)
