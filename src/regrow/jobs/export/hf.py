"""A folder for transformers' `from_pretrained`."""

import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from regrow.base.deferred import is_absent
from regrow.base.lazy_tensors import LazyTensors
from regrow.model.hub.origin import CONFIG, config_file, hub_files, quietly, without_paths
from regrow.model.hub.weights import lazy_state
from regrow.runs.tensor_file import open_tensors, write_tensors
from regrow.sparse.stored import densify, describe, lazily_dense

_WEIGHTS = "model.safetensors"
_BLOCK = re.compile(r"(.*?\.[0-9]+\.)?")  # as in `model.layers.7.`


def save_folder(folder: Path, model: Any, files: Mapping[str, bytes]) -> None:
    """Fill a folder with the model, made dense, and what a checkpoint's `files` add to it."""
    with quietly():
        if any(map(is_absent, model.parameters())):
            _save_by_block(folder, model)
        else:
            model.save_pretrained(folder, state_dict=densify(model.state_dict(), describe(model)))
    for name, content in hub_files({**files, CONFIG: config_file(model)}).items():
        (folder / name).write_bytes(content)
    for file in folder.glob("*config.json"):
        file.write_bytes(without_paths(file.read_bytes()))
    for weights in folder.glob("*.safetensors"):
        with suppress(PermissionError):  # some network disks have no modes
            shutil.copymode(folder / "config.json", weights)  # safetensors leaves a file to its owner alone


def _save_by_block(folder: Path, model: Any) -> None:
    """transformers renames, splits and joins tensors as it saves. So it saves each block, and its files are joined."""
    own = model.state_dict(keep_vars=True)
    dense = lazily_dense(lazy_state(model), describe(model))
    # It drops a tied weight's other names only if it is given them together, and as one tensor.
    first_names = {tensor: name for name, tensor in reversed(own.items())}
    blocks: dict[str, dict[str, str]] = {}
    for name in dense:
        first = first_names[own[name]] if name in own else name
        blocks.setdefault(_BLOCK.findall(first)[0], {})[name] = first

    saved = LazyTensors({})
    with TemporaryDirectory(dir=folder) as parts:
        for index, names in enumerate(blocks.values()):
            loaded = dict(dense.only(names.values()))
            model.save_pretrained(folder, state_dict={name: loaded[first] for name, first in names.items()})
            loaded.clear()
            saved |= open_tensors((folder / _WEIGHTS).rename(Path(parts, str(index))))
        write_tensors(folder / _WEIGHTS, saved)
        del saved  # a network disk cannot remove a folder with open files in it
