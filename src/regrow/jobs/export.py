"""Write a checkpoint's weights in a form that needs no regrow to load."""

import os
from pathlib import Path

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.runs.checkpoint import read_checkpoint
from regrow.runs.durable import atomically, write_tensors
from regrow.runs.folder import is_part_of_a_run
from regrow.sparse.stored import densify

FORMATS = ("safetensors",)


def export(path: str | Path, to: str | Path, *, format: str = "safetensors", trust_code: bool = False) -> Path:
    """Write one dense state dict that the plain PyTorch model loads strictly, and return where it is.

    `path` is a checkpoint, or a run, which means its last. `to` is a file, or a folder to put `model.safetensors` in.
    No code that the checkpoint names is imported.
    """
    if format not in FORMATS:
        raise InputError(f"{format!r} is not a format that regrow exports; {suggest(format, FORMATS)}")
    file = _destination(to)
    checkpoint = read_checkpoint(path, optimizer=False)
    weights = densify(checkpoint.model, checkpoint.sparse)
    with atomically(file) as partial:
        write_tensors(partial, weights)
    return file


def _destination(to: str | Path) -> Path:
    file = Path(to).expanduser()
    try:
        if file.is_dir() or str(to).endswith(os.sep):
            file /= "model.safetensors"
        if is_part_of_a_run(file):
            raise InputError(f"{file} is among a run's own files; export to somewhere else")
        if file.exists() and not file.is_file():
            raise InputError(f"{file} is not an ordinary file; export to somewhere else")
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot export to {file}: {error.strerror}; export to somewhere else") from None
    return file
