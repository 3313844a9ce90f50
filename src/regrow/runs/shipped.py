"""A shipped folder: one model for inference, in safetensors and JSON, with a checksum of each file. It has no code.

`regrow.json` lists the rest. A transformers model's config and tokenizer lie beside it, where transformers looks for
them, and a task's other files are under `files/`. Tensors and files that are equal are stored once.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from safetensors import safe_open
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensors, lazy
from regrow.runs.checkpoint import (
    CHECKPOINTS,
    SHIPPED,
    Checkpoint,
    read_trained,
    reading,
    require_checksums,
    sha256_of,
    stays_inside,
)
from regrow.runs.digests import bytes_of
from regrow.runs.outputs import filling
from regrow.runs.state_file import Damaged, Format, read_state, write_state
from regrow.runs.tensor_file import write_tensors

WEIGHTS = "weights.safetensors"
CARD = "README.md"
_FORMAT = Format(SHIPPED, "shipped folder", 1)
_HUB = "hf/"
_CONFIG = f"{_HUB}config.json"
# Without regrow, transformers looks for this file and stops. Were it to find weights, it would draw the sparse ones.
_MARKS = {
    "quantization_config": {"quant_method": "regrow"},
    "transformers_weights": "import-regrow-to-load-this-model.safetensors",
}
_FIELDS = {"step": int, "config": dict, "sparse": dict, "state": dict, "int8": list, "card": dict}
_INDEXES = {"files": dict, "places": dict, "same": dict}


@dataclass(frozen=True)
class Shipped(Checkpoint):
    """`model` has the packed tensors, and `config` only what running and scoring need: nothing for a bare module."""

    int8: Sequence[str] = ()
    card: Mapping[str, Any] = field(default_factory=dict)


def is_shipped(path: str | os.PathLike[str]) -> bool:
    """It need not be whole."""
    folder = Path(os.path.expanduser(path))  # noqa: PTH111
    has_the_rest = all(os.path.lexists(folder / name) for name in (WEIGHTS, CARD))
    return os.path.lexists(folder / SHIPPED) or (has_the_rest and not os.path.lexists(folder / CHECKPOINTS))


def read_model(path: str | os.PathLike[str], *, best: bool = False) -> Checkpoint:
    """A shipped folder, a checkpoint, or a run's last or `best` one."""
    if is_shipped(path) and best:
        raise InputError(f"--best chooses among a run's checkpoints, and {path} is one shipped model; leave it out")
    return read_shipped(Path(path).expanduser()) if is_shipped(path) else read_trained(Path(path), best=best)


def write_shipped(folder: Path, shipped: Shipped, card: str) -> None:
    """Whole or not at all. The card has no checksum, so that its owner can add to it."""
    places: dict[str, str] = {}
    contents: dict[bytes, str] = {}
    for name in sorted(shipped.files, key=lambda name: not name.startswith(_HUB)):
        if not stays_inside(name):
            raise InputError(f"a shipped folder cannot hold a file named {name!r}; give a name without '..'")
        content, own = shipped.files[name], name.removeprefix(_HUB) if name.startswith(_HUB) else f"files/{name}"
        places[name] = own if name.startswith(_HUB) else contents.get(content, own)
        contents.setdefault(content, own)
    tensors, same = distinct(shipped.model)
    with filling(folder, last=SHIPPED) as scratch:
        write_tensors(scratch / WEIGHTS, tensors)
        for name, place in places.items():
            content = shipped.files[name]
            (scratch / place).parent.mkdir(parents=True, exist_ok=True)
            (scratch / place).write_bytes(_as_json(json.loads(content) | _MARKS) if name == _CONFIG else content)
        (scratch / CARD).write_bytes(card.encode())
        checksums = {place: sha256_of(scratch / place) for place in (WEIGHTS, *places.values())}
        indexes = {"files": checksums, "places": places, "same": same}
        write_state(scratch, {key: getattr(shipped, key) for key in _FIELDS} | indexes, _FORMAT)


def read_shipped(folder: Path) -> Shipped:
    """Once every file has matched its checksum. Raises `Damaged`."""
    with reading(folder):
        content = read_state(folder, _FORMAT)
        if not all(type(content.get(key)) is kind for key, kind in (_FIELDS | _INDEXES).items()):
            raise Damaged(folder, f"{SHIPPED} needs {', '.join(_FIELDS | _INDEXES)}")
        require_checksums(folder, [WEIGHTS, *map(str, content["places"].values())], content["files"])
        files = {name: (folder / place).read_bytes() for name, place in content["places"].items()}
        with safe_open(folder / WEIGHTS, "pt", backend="pread") as file:  # a mapped file would count twice in memory
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    if absent := [key for key in content["same"].values() if key not in tensors]:
        raise Damaged(folder, f"{WEIGHTS} lacks {absent[0]}")
    tensors |= {key: tensors[first] for key, first in content["same"].items()}
    if _CONFIG in files:
        files[_CONFIG] = _as_json(
            {key: value for key, value in json.loads(files[_CONFIG]).items() if key not in _MARKS}
        )
    return Shipped(model=tensors, optimizer={}, files=files, path=folder, **{key: content[key] for key in _FIELDS})


def distinct(tensors: Mapping[str, Tensor]) -> tuple[LazyTensors, dict[str, str]]:
    """The tensors that repeat no earlier one, as a tied weight does, and for each of the rest that one's name."""
    firsts: dict[object, str] = {}
    same = {}
    for key, entry in lazy(tensors).entries.items():
        digest = xxhash.xxh3_128_digest(bytes_of(entry.load()).numpy().data)
        if (first := firsts.setdefault((digest, entry.dtype, entry.shape), key)) != key:
            same[key] = first
    return lazy(tensors).only(firsts.values()), same


def _as_json(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, indent=2, sort_keys=True).encode() + b"\n"
