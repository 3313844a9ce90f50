"""Write a model's weights in a form that needs no regrow to load."""

import copy
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.model.hub.origin import CONFIG, Origin, save_folder, transformers
from regrow.runs.checkpoint import Checkpoint, read_trained
from regrow.runs.durable import PARTIAL, atomically, explaining_failure, sync
from regrow.runs.outputs import destination, folder_destination, is_output, save_tensors
from regrow.serving.loading import trained_module
from regrow.serving.onnx_file import require_onnx, write_onnx
from regrow.serving.signature import signatures_of_checkpoint, signatures_of_module
from regrow.sparse.stored import densify, describe
from regrow.tasks.registry import spec_of

FORMATS = ("safetensors", "onnx", "hf")

log = logging.getLogger("regrow")


def export(
    path: str | Path | nn.Module,
    to: str | Path,
    *,
    format: str | None = None,
    best: bool = False,
    example: Any = None,
    trust_code: bool = False,
) -> Path:
    """Write a model with zeros for the missing connections, and return where it is.

    `path` is a checkpoint; a run, which means its last checkpoint or its `best`; or a module, which stays as it is.

    - `safetensors` is one state dict that the plain PyTorch model loads strictly. `to` is a file, or a folder to put
      `model.safetensors` in. No code that the checkpoint names is imported.
    - `onnx` is a graph for any batch size, and any length or image size that the model takes. It is kept only if
      onnxruntime agrees with PyTorch. `to` is a file, or a folder to put `model.onnx` in. A module needs an `example`
      batch: a tensor, a tuple of arguments or a mapping of keywords.
    - `hf` is a folder for transformers' `from_pretrained`, with the tokenizer or image processor. `to` is new or empty.

    The default is `onnx` if `to` ends in `.onnx`, and otherwise `safetensors`. A file that regrow did not write is
    never replaced. For `onnx` and `hf`, a model of your own task is built by your function, which needs `trust_code`.
    """
    if format is None:
        format = "onnx" if Path(to).suffix.lower() == ".onnx" else "safetensors"
    if format not in FORMATS:
        raise InputError(f"{format!r} is not a format that regrow exports; {suggest(format, FORMATS)}")
    _check_source(path, format, best, example)
    if format == "onnx":
        require_onnx()
    target = _empty_folder(to) if format == "hf" else destination(to, f".{format}", "model")
    source = _unwrapped(path) if isinstance(path, nn.Module) else read_trained(path, best=best)
    if format == "hf":
        _export_folder(source, target, trust_code)
    elif format == "onnx":
        _export_onnx(source, target, example, trust_code)
    elif isinstance(source, nn.Module):
        save_tensors(target, densify(source.state_dict(), describe(source)))
    else:
        save_tensors(target, densify(source.model, source.sparse))
    return target


def _check_source(path: object, format: str, best: bool, example: Any) -> None:
    is_module = isinstance(path, nn.Module)
    if not (is_module or isinstance(path, str | os.PathLike)):
        raise InputError(f"export takes a run, a checkpoint or a torch.nn.Module, not a {type(path).__name__}")
    if is_module and best:
        raise InputError("best chooses among a run's checkpoints, and a module has none; leave it out")
    if is_module and format == "onnx" and example is None:
        raise InputError("ONNX traces the module on a batch of inputs; give one, as in example=torch.randn(2, 784)")
    if example is not None and not is_module:
        raise InputError("example is for a module, since a run has inputs of its own; leave it out")


def _unwrapped(module: nn.Module) -> nn.Module:
    """The plain model, without the wrappers of `torch.compile` and data parallelism, which would add to its keys.

    A parent that holds a wrapper is copied without its tensors, so the user's model stays as it is.
    """
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    if (compiled := module._modules.get("_orig_mod")) is not None:
        return _unwrapped(compiled)
    children = {name: child if child is None else _unwrapped(child) for name, child in module._modules.items()}
    if children != module._modules:
        module = copy.copy(module)
        module._modules = children
    return module


def _export_onnx(source: Checkpoint | nn.Module, file: Path, example: Any, trust_code: bool) -> None:
    if isinstance(source, nn.Module):
        signatures = partial(signatures_of_module, source, example)
    else:
        signatures = partial(signatures_of_checkpoint, source, trust_code=trust_code)
    with _filling(file.parent) as scratch:  # a large graph names the file of its weights, so both need their own names
        write_onnx(scratch / file.name, signatures)
        weights = file.with_name(f"{file.name}.data")
        if (scratch / weights.name).exists() and os.path.lexists(weights) and not (file.exists() and is_output(file)):
            raise InputError(f"{weights} exists, and is not a file that regrow wrote; move it, or give another --to")


def _export_folder(source: Checkpoint | nn.Module, folder: Path, trust_code: bool) -> None:
    model: nn.Module | None
    if isinstance(source, nn.Module):
        model, subject = source, f"this {type(source).__name__}"
    else:
        task = source.config.get("task")
        may_be_one = CONFIG in source.files or not spec_of(task).serving
        model = trained_module(source, trust_code=trust_code) if may_be_one else None
        subject = f"the model of {source.path} (task {task})"
    if model is None or not isinstance(model, transformers().PreTrainedModel):
        raise InputError(f"{subject} is not a transformers model; use --format safetensors")
    files = {} if isinstance(source, nn.Module) else source.files or _files_of_pretrained(source)
    with _filling(folder) as scratch:
        save_folder(scratch, model, files)
        for file in scratch.glob("*config.json"):
            fields = json.loads(file.read_bytes(), object_hook=_without_paths)
            file.write_bytes(json.dumps(fields, indent=2).encode() + b"\n")


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    """A model or tokenizer notes where it was loaded from, and transformers never reads that back."""
    return {
        key: value
        for key, value in fields.items()
        if not (key.endswith(("name_or_path", "_file", "cache_dir")) and isinstance(value, str))
    }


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
    """A scratch folder whose files move to `folder` at the end. An existing one is kept: it may be a git clone."""
    if not folder.exists():
        with atomically(folder.resolve()) as new:
            new.mkdir()
            yield new
        return
    with explaining_failure(folder), TemporaryDirectory(prefix=PARTIAL, dir=folder) as scratch:
        yield Path(scratch)
        for file in Path(scratch).iterdir():
            sync(file)
            file.replace(folder / file.name)


def _empty_folder(to: str | Path) -> Path:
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
