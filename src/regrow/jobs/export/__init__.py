"""Write a model out: as a sparse folder to ship, or in a form that needs no regrow to load."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from regrow.base.deferred import deferring
from regrow.base.dtensor import is_under_fsdp
from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.jobs.export.hf import save_folder
from regrow.jobs.export.sparse import files_of_pretrained, ship_checkpoint
from regrow.model.hub.origin import CONFIG, is_transformers
from regrow.runs.checkpoint import Checkpoint, read_trained
from regrow.runs.outputs import destination, empty_folder, filling, is_output, save_tensors
from regrow.serving.loading import source_of, trained_module
from regrow.serving.onnx_file import require_onnx, write_onnx
from regrow.serving.quantizing import all_in_int8
from regrow.serving.shipping import require_quantize, ship, shipped_of
from regrow.serving.signature import signatures_of_checkpoint, signatures_of_module
from regrow.sparse.int8 import require_floats
from regrow.sparse.packing import pack
from regrow.sparse.stored import describe, lazily_dense
from regrow.tasks.registry import spec_of

FORMATS = ("sparse", "safetensors", "onnx", "hf")


def export(
    path: str | Path | nn.Module,
    to: str | Path,
    *,
    format: str | None = None,
    quantize: str | None = None,
    best: bool = False,
    example: Any = None,
    trust_code: bool = False,
) -> Path:
    """Write a model, and return where it is. All formats but `sparse` have zeros for the missing connections.

    `path` is a checkpoint; a run, which means its last checkpoint or its `best`; or a module, which stays as it is.

    - `sparse` is a small folder for `load`, `predict` and `evaluate`. `to` is new or empty. With `quantize="int8"`, a
      run is scored on its validation data, and layers that int8 would spoil stay in floating point.
    - `safetensors` is one state dict that the plain PyTorch model loads strictly. `to` is a file, or a folder to put
      `model.safetensors` in. No code that the checkpoint names is imported.
    - `onnx` is a graph for any batch size, and any length or image size that the model takes. It is kept only if
      onnxruntime agrees with PyTorch. `to` is a file, or a folder to put `model.onnx` in. A module needs an `example`
      batch: a tensor, a tuple of arguments or a mapping of keywords.
    - `hf` is a folder for transformers' `from_pretrained`, with the tokenizer or image processor. `to` is new or empty.

    The default is `onnx` if `to` ends in `.onnx`, and otherwise `safetensors`. A file that regrow did not write is
    never replaced. For `onnx`, `hf` and int8, your own task's function builds the model, which needs `trust_code`.
    """
    if format is None:
        format = "onnx" if Path(to).suffix.lower() == ".onnx" else "safetensors"
    if format not in FORMATS:
        raise InputError(f"{format!r} is not a format that regrow exports; {suggest(format, FORMATS)}")
    _check_source(path, format, best, example)
    require_quantize(quantize)
    if quantize and format != "sparse":
        raise InputError(f"only the format sparse can be quantised, and this is {format}; give --format sparse")
    if format == "sparse" and isinstance(path, nn.Module):
        return save(path, to, quantize)
    if format == "onnx":
        require_onnx()
    target = empty_folder(to) if format in ("sparse", "hf") else destination(to, f".{format}", "model")
    source = _unwrapped(path) if isinstance(path, nn.Module) else read_trained(path, best=best)
    if isinstance(source, nn.Module):
        require_floats(source, f"the format {format}")
    if format == "sparse" and isinstance(source, Checkpoint):
        ship_checkpoint(source, target, quantize, trust_code=trust_code)
    elif format == "hf":
        _export_folder(source, target, trust_code)
    elif format == "onnx":
        _export_onnx(source, target, example, trust_code)
    elif isinstance(source, nn.Module):
        save_tensors(target, lazily_dense(source.state_dict(), describe(source)))
    else:
        save_tensors(target, lazily_dense(source.model, source.sparse))
    return target


def save(
    model: nn.Module, folder: str | os.PathLike[str], quantize: str | None = None, *, tokenizer: Any = None
) -> Path:
    """Write a shipped folder, which is new or empty, and return where it is. The model stays as it is.

    With `quantize="int8"` every layer that can be is quantised. There is no data here to score that on.
    A transformers model may come with its `tokenizer` or image processor. One from `load` keeps its task and files.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"save takes a torch.nn.Module, not a {type(model).__name__}; for a run, use regrow.export")
    require_quantize(quantize)
    target, source, model = empty_folder(folder), source_of(model), _unwrapped(model)
    packed = all_in_int8(model) if quantize else pack(model)
    ship(target, shipped_of(packed, source, model, *([] if tokenizer is None else [tokenizer])))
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
    if is_under_fsdp(module):
        raise InputError(
            "the model is sharded by FSDP; load get_model_state_dict(model, options=StateDictOptions("
            "full_state_dict=True)) into a copy that is not, and export that"
        )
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
    with filling(file.parent) as scratch:  # a large graph names the file of its weights, so both need their own names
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
        with deferring():
            model = trained_module(source, trust_code=trust_code) if may_be_one else None
        subject = f"the model of {source.path} (task {task})"
    if model is None or not is_transformers(model):
        raise InputError(f"{subject} is not a transformers model; use --format safetensors")
    files = {} if isinstance(source, nn.Module) else source.files or files_of_pretrained(source)
    with filling(folder) as scratch:
        save_folder(scratch, model, files)
