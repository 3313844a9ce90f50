"""Write a checkpoint's weights in a form that needs no regrow to load."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.jobs.destination import destination
from regrow.jobs.onnx_file import require_onnx, write_onnx
from regrow.jobs.trained import trained_module
from regrow.runs.checkpoint import Checkpoint, read_checkpoint
from regrow.runs.durable import PARTIAL, atomically, explaining_failure, sync, write_tensors
from regrow.runs.folder import is_part_of_a_run
from regrow.sparse.stored import densify
from regrow.tasks.hub import CONFIG, Origin, save_folder, transformers
from regrow.tasks.registry import BUILT_IN_TASKS

FORMATS = ("safetensors", "onnx", "hf")

log = logging.getLogger("regrow")


def export(path: str | Path, to: str | Path, *, format: str | None = None, trust_code: bool = False) -> Path:
    """Write a checkpoint, or a run's last, with zeros for the missing connections, and return where it is.

    - `safetensors` is one state dict that the plain PyTorch model loads strictly. `to` is a file, or a folder to put
      `model.safetensors` in. No code that the checkpoint names is imported.
    - `onnx` is a graph for any batch size, and any length or image size that the model takes. It is kept only if
      onnxruntime agrees with PyTorch. `to` is a file, or a folder to put `model.onnx` in.
    - `hf` is a folder for transformers' `from_pretrained`, with the tokenizer or image processor. `to` is new or empty.

    The default is `onnx` if `to` ends in `.onnx`, and otherwise `safetensors`. For `onnx` and `hf`, a model of your own
    task is built by your function, which needs `trust_code`.
    """
    if format is None:
        format = "onnx" if Path(to).suffix.lower() == ".onnx" else "safetensors"
    if format not in FORMATS:
        raise InputError(f"{format!r} is not a format that regrow exports; {suggest(format, FORMATS)}")
    if format == "hf":
        return _export_folder(path, Path(to).expanduser(), trust_code)
    if format == "onnx":
        return _export_onnx(path, to, trust_code)
    file = destination(to, "model.safetensors")
    checkpoint = read_checkpoint(path, optimizer=False)
    weights = densify(checkpoint.model, checkpoint.sparse)
    with atomically(file) as partial:
        write_tensors(partial, weights)
    return file


def _export_onnx(path: str | Path, to: str | Path, trust_code: bool) -> Path:
    require_onnx()
    file = destination(to, "model.onnx")
    checkpoint = read_checkpoint(path, optimizer=False)
    with _filling(file.parent) as partial:  # a large graph names the file of its weights, so both need their own names
        write_onnx(partial / file.name, checkpoint, trust_code=trust_code)
    return file


def _export_folder(path: str | Path, folder: Path, trust_code: bool) -> Path:
    _require_empty(folder)
    checkpoint = read_checkpoint(path, optimizer=False)
    task = checkpoint.config.get("task")
    may_be_one = CONFIG in checkpoint.files or task not in BUILT_IN_TASKS
    model = trained_module(checkpoint, trust_code=trust_code) if may_be_one else None
    if model is None or not isinstance(model, transformers().PreTrainedModel):
        raise InputError(f"the model of {path} (task {task}) is not a transformers model; use --format safetensors")
    files = checkpoint.files or _files_of_pretrained(checkpoint)
    with _filling(folder) as partial:
        save_folder(partial, model, files)
    return folder


def _files_of_pretrained(checkpoint: Checkpoint) -> dict[str, bytes]:
    """A user's task stores no tokenizer or image processor, but the model that it started from may have one."""
    name = checkpoint.config.get("model", {}).get("pretrained")
    try:
        files = Origin.named(name).companions() if name else {}
    except InputError:
        files = {}
    if not files:
        log.warning("model.pretrained leads to no tokenizer or image processor; add yours with its save_pretrained.")
    return files


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """A place whose files move to `folder` once all are whole. One that exists stays itself: it may be a clone."""
    if not folder.exists():
        with atomically(folder.resolve()) as partial:
            partial.mkdir()
            yield partial
        return
    with explaining_failure(folder), TemporaryDirectory(prefix=PARTIAL, dir=folder) as scratch:
        yield Path(scratch)
        for file in Path(scratch).iterdir():
            sync(file)
            file.replace(folder / file.name)


def _require_empty(folder: Path) -> None:
    """Hidden files, such as a repository's, do not count."""
    if is_part_of_a_run(folder):
        raise InputError(f"{folder} is among a run's own files; export to somewhere else")
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror}; give a new or empty folder") from None
    if names:
        raise InputError(f"{folder} holds files already, such as {names[0]}; give a new or empty folder")
