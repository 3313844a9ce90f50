"""The file that `--to` names, checked before the work that fills it."""

import os
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.runs.folder import is_part_of_a_run


def destination(to: str | os.PathLike[str], default_name: str | None = None) -> Path:
    """An ordinary file, new or not, that is none of a run's own.

    With a `default_name`, `to` may be a folder to put that file in, and missing folders are made.
    """
    file = Path(os.path.expanduser(to))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft)
    try:
        if default_name and (file.is_dir() or str(to).endswith(os.sep)):
            file /= default_name
        if is_part_of_a_run(file):
            raise InputError(f"{file} is among a run's own files; give another --to")
        if file.exists() and not file.is_file():
            raise InputError(f"{file} is not an ordinary file; give another --to")
        if default_name:
            file.parent.mkdir(parents=True, exist_ok=True)
        elif not file.parent.is_dir():
            raise InputError(f"--to {file}: there is no folder {file.parent}; make it first")
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}; give another --to") from None
    return file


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
