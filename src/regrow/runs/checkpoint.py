"""A checkpoint: a folder of safetensors files and JSON, with a checksum of each. Nothing in it is code."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensor, LazyTensors, lazy
from regrow.runs.durable import atomically
from regrow.runs.state_file import STATE, Damaged, read_state, write_state
from regrow.runs.tensor_file import open_tensors, write_tensors

CHECKPOINTS = "checkpoints"
AVERAGES = "averages"
RESULT = "result.json"
SHIPPED = "regrow.json"
SET_ASIDE = ".damaged"
_MODEL = "model.safetensors"
_OPTIMIZER = "optimizer.safetensors"
_EMA = "ema.safetensors"
_FILES = "files/"
_STEP_NAME = re.compile(r"step-([0-9]{8,})")
_FIELDS = {"step": int, "config": dict, "sparse": dict, "state": dict, "files": dict}

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Checkpoint:
    """A run after `step` steps. It is the same whatever layout trained it.

    One that was read has `LazyTensors`, which go to the disk at each lookup.
    """

    step: int
    config: dict[str, Any]
    model: Mapping[str, Tensor] = field(repr=False)
    """The model's state dict. A tied tensor is there under each of its names."""
    optimizer: Mapping[str, Mapping[str, Tensor]] = field(repr=False)
    """Each parameter's optimiser state, by the parameter's name."""
    sparse: dict[str, Any]
    """The description of each sparse layer."""
    state: dict[str, Any]
    """The rest of the training state, as JSON data that may hold NaN and infinity."""
    files: dict[str, bytes] = field(repr=False)
    """The task's files, such as a tokenizer."""
    path: Path | None = None
    """The folder that it was read from."""
    ema: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    """With `train.ema`, the moving average of the tensors in `model` that training changes."""

    def without_tensors(self) -> "Checkpoint":
        """Small enough to give to every process."""
        return replace(self, model={}, optimizer={}, ema={})

    def tensors(self) -> LazyTensors:
        """Those of the model, the optimiser and the moving average together, as `with_tensors` takes them."""
        model, optimizer, ema = lazy(self.model), _joined(self.optimizer), lazy(self.ema)
        return model.prefixed("model/") | optimizer.prefixed("optimizer/") | ema.prefixed("ema/")

    def with_tensors(self, tensors: LazyTensors) -> "Checkpoint":
        model, optimizer, ema = map(tensors.under, ("model/", "optimizer/", "ema/"))
        return replace(self, model=model, optimizer=_split(optimizer), ema=ema)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def in_natural_order(name: str) -> str:
    """A sort key that puts `seed-2` before `seed-10`."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """What in a folder is named for a step, in step order."""
    names = {path: _STEP_NAME.fullmatch(path.name.removesuffix(suffix)) for path in folder.glob(f"step-*{suffix}")}
    return dict(sorted((int(found[1]), path) for path, found in names.items() if found))


def write_checkpoint(folder: Path, checkpoint: Checkpoint, allow: Callable[[], object] = bool) -> None:
    """Make `folder`, whole or not at all. `allow` is called at the last moment, and may raise."""
    files = {_FILES + name: content for name, content in checkpoint.files.items()}
    tensors = {_MODEL: checkpoint.model, _OPTIMIZER: _joined(checkpoint.optimizer)}
    tensors |= {_EMA: checkpoint.ema} if checkpoint.ema else {}
    with atomically(folder, allow) as partial:
        partial.mkdir()
        checksums = {name: write_tensors(partial / name, held) for name, held in tensors.items()}
        for name, content in files.items():
            if not stays_inside(name):
                raise InputError(f"a checkpoint cannot hold a file named {name!r}; give a name without '..'")
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
            checksums[name] = hashlib.sha256(content).hexdigest()
        write_state(partial, {key: getattr(checkpoint, key) for key in _FIELDS} | {"files": checksums})


def read_checkpoint(path: str | Path, *, optimizer: bool = True, best: bool = False) -> Checkpoint:
    """A checkpoint folder, or a run's last whole checkpoint, or its `best`. Every file is verified, read or not."""
    path = _existing_folder(path)
    refuse_shipped(path)
    if best:
        return _load(_best_of(path), optimizer)
    if is_checkpoint(path):
        return _load(path, optimizer)
    if checkpoint := last_whole_checkpoint(path, optimizer=optimizer):
        return checkpoint
    if checkpoints_of(path):
        raise InputError(f"every checkpoint in {path} is damaged; restore one from a copy, or train again")
    example = find_checkpoints(path)[-1]
    raise InputError(f"{path} is neither a run nor a checkpoint; name one of those under it, such as {example}")


def refuse_shipped(folder: Path) -> None:
    if os.path.lexists(folder / SHIPPED):
        raise InputError(f"{folder} is a shipped folder, which only load, predict and eval take; give its run")


def read_trained(path: str | Path, *, best: bool = False) -> Checkpoint:
    """A checkpoint to score or to use: without the optimiser, and with the averaged weights if it has them."""
    checkpoint = read_checkpoint(path, optimizer=False, best=best)
    return replace(checkpoint, model=lazy(checkpoint.model) | checkpoint.ema, ema={})


def last_whole_checkpoint(run: Path, *, optimizer: bool = True) -> Checkpoint | None:
    for folder in reversed(checkpoints_of(run).values()):
        try:
            return _load(folder, optimizer)
        except Damaged as damage:
            log.warning(f"{damage}; going back to the last whole checkpoint, if there is one")
    return None


def find_checkpoints(path: str | Path) -> list[Path]:
    """The checkpoints at or under `path`: run by run, and in step order within each. They are not verified."""
    found = find_folders(path, is_checkpoint)
    if not found:
        raise InputError(f"{path} holds no checkpoint; give a run that has saved one, or a folder with {STATE} in it")
    return found


def find_folders(path: str | Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """The wanted folders at or under `path`, in natural order. Nothing is looked for inside one of them."""
    return list(_walk(_existing_folder(path), is_wanted, set()))


def checkpoints_of(run: Path) -> dict[int, Path]:
    """A run's checkpoints by step, whole or not. Its `checkpoints` folder will do for the run."""
    found = by_step(run / CHECKPOINTS) or by_step(run)
    return {step: folder for step, folder in found.items() if folder.is_dir()}


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder has a checkpoint's name or its files. It need not be whole."""
    return bool(_STEP_NAME.fullmatch(folder.name)) or all(os.path.lexists(folder / name) for name in (STATE, _MODEL))


def verify(folder: Path) -> dict[str, Any]:
    """The content of a checkpoint's `state.json`, once every file has matched its checksum. Raises `Damaged`."""
    with reading(folder):
        content = read_state(folder)
        if not all(type(content.get(key)) is kind for key, kind in _FIELDS.items()) or content["step"] < 0:
            raise Damaged(folder, f"{STATE} needs {', '.join(_FIELDS)}")
        require_checksums(folder, [_MODEL, _OPTIMIZER], content["files"])
    return content


def require_checksums(folder: Path, needed: Iterable[str], checksums: Mapping[str, str]) -> None:
    for name in dict.fromkeys([*needed, *checksums]):
        if not stays_inside(name):
            raise Damaged(folder, f"it names a file outside it, {name!r}")
        if not (folder / name).is_file():
            raise Damaged(folder, f"{name} is missing")
        if sha256_of(folder / name) != checksums.get(name):
            raise Damaged(folder, f"{name} does not match its checksum")


def read_some_tensors(folder: Path, names: Iterable[str]) -> dict[str, Tensor]:
    """Those of these that the model of a verified checkpoint has. The rest of it is not loaded."""
    with reading(folder):
        return dict(open_tensors(folder / _MODEL).only(names))


def _best_of(run: Path) -> Path:
    if is_checkpoint(run) or not (saved := checkpoints_of(run)):
        raise InputError(f"--best chooses among a run's checkpoints, and {run} has none in it; give the run's folder")
    step = _best_step(run, saved[max(saved)])
    if step is None:
        raise InputError(f"{run} names no best checkpoint; score them with `regrow eval {run}`, and give that one")
    if step not in saved:
        raise InputError(
            f"the best score of {run} was at step {step}, which has no checkpoint; "
            f"score those that it has with `regrow eval {run}`, and give the best of them"
        )
    return saved[step]


def _best_step(run: Path, newest: Path) -> int | None:
    """A finished run names it in its result, and an unfinished one in its newest checkpoint."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        result = json.loads((run / RESULT).read_bytes())
        if "sweep" in result or "val" in result:  # a run that was scored once has no `sweep`
            return int(result["sweep"]["best"]["step"] if "sweep" in result else result["step"])
    with reading(newest):
        return read_state(newest)["state"].get("best")


def _load(folder: Path, with_optimizer: bool) -> Checkpoint:
    content = verify(folder)
    with reading(folder):
        model = open_tensors(folder / _MODEL)
        optimizer = _split(open_tensors(folder / _OPTIMIZER)) if with_optimizer else {}
        ema = open_tensors(folder / _EMA) if _EMA in content["files"] else LazyTensors({})
        names = [name for name in content["files"] if name.startswith(_FILES)]
        files = {name.removeprefix(_FILES): (folder / name).read_bytes() for name in names}
    return Checkpoint(
        content["step"], content["config"], model, optimizer, content["sparse"], content["state"], files, folder, ema
    )


def _joined(optimizer: Mapping[str, Mapping[str, Tensor]]) -> LazyTensors:
    """The optimiser's state under names such as `head.weight.exp_avg`."""
    parts = {name: lazy(state).entries for name, state in optimizer.items()}
    return LazyTensors({f"{name}.{key}": entry for name, part in parts.items() for key, entry in part.items()})


def _split(joined: LazyTensors) -> dict[str, LazyTensors]:
    parts: dict[str, dict[str, LazyTensor]] = {}
    for whole_name, entry in joined.entries.items():
        name, _, key = whole_name.rpartition(".")
        parts.setdefault(name, {})[key] = entry
    return {name: LazyTensors(entries) for name, entries in parts.items()}


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """A missing or corrupt file raises `Damaged`. A lack of permission does not, so no run is rewound for it."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError) as error:
        raise Damaged(folder, f"{Path(error.filename or 'a file').name} is missing") from None
    except SafetensorError as error:
        raise Damaged(folder, f"its tensors cannot be read ({error})") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror}; check its permissions") from None


def _walk(folder: Path, is_wanted: Callable[[Path], bool], seen: set[Path]) -> Iterator[Path]:
    if is_wanted(folder):
        yield folder
    elif (real := folder.resolve()) not in seen and os.access(folder, os.R_OK | os.X_OK):
        seen.add(real)  # links may form a loop
        inside = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
        for path in sorted(inside, key=lambda path: in_natural_order(path.name)):
            if not (path.name.endswith(SET_ASIDE) or (path.name == AVERAGES and checkpoints_of(folder))):
                yield from _walk(path, is_wanted, seen)


def _existing_folder(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where it may not look)
        fault = "is a file" if os.path.lexists(path) else "does not exist"
        raise InputError(f"{path} {fault}; give the folder of a run or of a checkpoint")
    return path


def stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and "\0" not in name


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
