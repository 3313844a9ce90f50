"""Making what a shipped folder holds, from a module or a checkpoint."""

import json
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from regrow.base.errors import InputError
from regrow.base.wording import listed
from regrow.config.schema import Config
from regrow.model.hub.origin import CONFIG, FOLDER, files_of, is_transformers, without_paths
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.shipped import Shipped, distinct, write_shipped
from regrow.sparse.packing import Packed
from regrow.sparse.stored import read_description
from regrow.tasks.recipes import stored_config
from regrow.tasks.registry import spec_of


def require_quantize(quantize: str | None) -> None:
    if quantize not in (None, "int8"):
        raise InputError(f"quantize is {quantize!r}; give int8, or leave it out")


def shipped_of(packed: Packed, source: Checkpoint | None, model: nn.Module | None, *parts: Any) -> Shipped:
    """`source` says what task the model is for. `parts` save themselves, as tokenizers do."""
    files, config, state = {}, {}, {"epoch": source.state["epoch"] if source else 0.0}
    if source and "task" in source.config:
        files = dict(spec_of(source.config["task"]).files(source))
        config = _without_places(stored_config(source.config, trust_code=True), is_int8=bool(packed.int8))
    elif source:
        files, config = dict(source.files), source.config
    if model is not None and is_transformers(model):
        files |= _hub_files(model, parts)
        state["is_of_transformers"] = type(model).__module__.startswith("transformers.")
    elif parts:
        raise InputError("only a transformers model is shipped with a tokenizer; save it in the folder yourself")
    files = {name: without_paths(data) if name.endswith("config.json") else data for name, data in files.items()}
    step = source.step if source else 0
    return Shipped(step, config, packed.tensors, {}, dict(packed.sparse), state, files, int8=[*packed.int8])


def ship(folder: Path, shipped: Shipped, scores: Mapping[str, Any] | None = None, floats: Collection[str] = ()) -> None:
    """`scores` has the validation scores of the `run` and of the `folder`. `floats` are layers kept out of int8."""
    grids = [read_description(name, layer) for name, layer in shipped.sparse.items()]
    kept, whole = sum(count * grid.block_area for grid, count in grids), sum(g.size * g.block_area for g, _ in grids)
    card = {
        "density": kept / whole if whole else 1.0,
        "bytes": sum(entry.nbytes for entry in distinct(shipped.model)[0].entries.values()),
        "quantize": "int8" if shipped.int8 else None,
        "kept_in_floating_point": [*floats],
        "scores": dict(scores or {}),
    }
    write_shipped(folder, replace(shipped, card=card), _card_text(shipped, card))


def _hub_files(model: Any, parts: tuple[Any, ...]) -> dict[str, bytes]:
    files = {name: content for name, content in files_of(model, *parts).items() if name.startswith(FOLDER)}
    fields = json.loads(
        files[CONFIG], object_hook=lambda part: part | {"dtype": "float32"} if "dtype" in part else part
    )
    files[CONFIG] = json.dumps(fields | {"dtype": "float32"}).encode()
    if model.can_generate():
        files[f"{FOLDER}generation_config.json"] = model.generation_config.to_json_string().encode()
    return files


def _without_places(config: Config, *, is_int8: bool) -> dict[str, Any]:
    """What running and scoring need, without anything that names a file of this machine or Python code."""
    plain = config.plain()
    kept = {"seed": plain["seed"], "batch": plain["batch"]} | ({} if is_int8 else {"precision": plain["precision"]})
    kept["eval"] = {key: plain["eval"][key] for key in ("metric", "better", "micro")}
    is_built_in = spec_of(config.task).serving is not None
    for name in ("model", "data"):
        section = kept[name] = {}
        for key, value in getattr(config, name):
            is_source = key in ("pretrained", "tokenizer") and isinstance(value, str)
            if is_source and _is_place(value):
                section[key] = "shipped"  # the folder has all that was read from there
            elif key not in ("path", "val_path") and not isinstance(value, os.PathLike):
                section[key] = plain[name][key]
    if not is_built_in:  # any text among a user's own settings may be a file's name or a secret
        kept |= {name: _without_texts(kept[name]) for name in ("model", "data")}
    return kept | ({"task": config.task} if is_built_in else {})


def _is_place(name: str) -> bool:
    """A hub name has at most one slash, and starts with no dot or tilde."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.lexists(name)


def _without_texts(settings: Mapping[str, Any]) -> dict[str, Any]:
    parts = {key: _without_texts(value) if isinstance(value, Mapping) else value for key, value in settings.items()}
    return {key: part for key, part in parts.items() if isinstance(part, Mapping) or '"' not in json.dumps(part)}


def _card_text(shipped: Shipped, card: Mapping[str, Any]) -> str:
    task = shipped.config.get("task")
    rows = [
        ["Task", f"`{task}`" if task else "The maker's own"],
        ["Density", f"{card['density']:.3g}, over {len(shipped.sparse)} sparse layers"],
        ["Weights", f"{card['bytes'] / 1e6:.3g} MB, in {card['quantize'] or 'floating point'}"],
    ]
    if floats := card["kept_in_floating_point"]:
        rows.append(["Kept in floating point", _as_text(listed(floats))])
    run, own = (card["scores"].get(key, {}) for key in ("run", "folder"))
    for name, score in own.items():
        before = f" ({run[name]:.5g} before int8)" if shipped.int8 and name != "count" and name in run else ""
        rows.append([f"Validation {_as_text(name)}", f"{score:.5g}{before}" if math.isfinite(score) else str(score)])
    builds_itself = task or shipped.state.get("is_of_transformers")
    call = 'regrow.load("FOLDER")' if builds_itself else 'regrow.load("FOLDER", model=MyModel())'
    table = "".join(f"| {name} | {value} |\n" for name, value in rows)
    use = f"```python\nimport regrow\n\nmodel = {call}\n```\n"
    return f"# A model shipped with regrow\n\n| | |\n| --- | --- |\n{table}\n{use}"


def _as_text(name: str) -> str:
    """A layer's or a metric's name, which Markdown is not to read."""
    return "".join(char if char.isalnum() or char in " .,_-" else f"&#{ord(char)};" for char in name)
