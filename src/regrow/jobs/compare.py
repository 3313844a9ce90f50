"""Where two runs start to differ, by how much, and the likely reason: `regrow compare`."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensors, lazy, pieces
from regrow.config.identity import DATA_PLACES, RECIPE_KEYS, differences
from regrow.runs.checkpoint import Checkpoint, checkpoints_of, in_natural_order, is_checkpoint, read_checkpoint
from regrow.runs.digests import bytes_of
from regrow.runs.folder import RunFolder, is_run
from regrow.runs.metrics import read_records
from regrow.runs.state_file import Damaged, read_state

_MACHINE = {"torch": "PyTorch build", "processor": "processor", "device": "device", "kernels": "sparse kernels"}
_UNRECORDED_CAUSE = (
    "the recipe, data, compute and machine agree; so the code or the starting weights changed, a run was resumed "
    "under other compute, or the model or data draws from a generator that regrow does not seed"
)

log = logging.getLogger("regrow")


@dataclass
class _Side:
    """What one of the two has recorded. `config` and `state` follow the checkpoint that was read last."""

    path: Path
    checkpoints: dict[int, Path]
    config: dict[str, Any]
    state: dict[str, Any] = field(default_factory=dict)
    losses: dict[int, float | None] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def record(self) -> dict[str, Any]:
        """Where its data's fingerprint and its starting point are recorded."""
        return self.state or self.result

    def read(self, step: int) -> Checkpoint:
        checkpoint = read_checkpoint(self.checkpoints[step])
        self.config, self.state = checkpoint.config, checkpoint.state
        return checkpoint


def compare(a: str | Path, b: str | Path) -> dict[str, Any]:
    """Compare two runs or checkpoints, bit for bit, at the steps that both have recorded.

    Returns:
        `same`; `same_at`, the last step before any difference at which the weights are known to be equal; `step`, the
        first known to differ; `tensor`, the first that differs in the first checkpoint that does, with the size of the
        difference; and `causes`, the likeliest first. What does not apply, or is not known, is None.
    """
    left, right = _side(Path(a).expanduser()), _side(Path(b).expanduser())
    same_at, tensor = _compare_checkpoints(left, right)
    known = [tensor["step"]] if tensor else []
    if left.result and left.result.get("step") == right.result.get("step"):
        if left.result.get("weights_sha256") != right.result.get("weights_sha256"):
            known.append(left.result["step"])
        elif not tensor:
            same_at = left.result["step"]
    known += [step for step in _steps_of_unequal_loss(left, right) if step > (same_at or 0)]
    if same_at is None and not known:
        raise InputError(
            f"{left.path} and {right.path} have no checkpoint of the same step ({_saved(left)} against "
            f"{_saved(right)}); save both at one step, with --stop-at or checkpoint.every, or name two checkpoints"
        )
    return {
        "same": not known,
        "same_at": same_at,
        "step": min(known, default=None),
        "tensor": tensor,
        "causes": (list(_causes(left, right)) or [_UNRECORDED_CAUSE]) if known else [],
    }


def _side(path: Path) -> _Side:
    if is_checkpoint(path) or not is_run(path):
        checkpoint = read_checkpoint(path, optimizer=False)  # which explains whatever else the path may be
        return _Side(path, {checkpoint.step: checkpoint.path or path}, checkpoint.config, checkpoint.state)
    run = RunFolder(path)  # never entered, so a live run can be compared too
    losses = {line["step"]: line["train"].get("loss") for line in read_records(path) if "train" in line}
    checkpoints = checkpoints_of(path)
    return _Side(path, checkpoints, run.stored_config() or {}, _last_state(checkpoints), losses, run.result() or {})


def _last_state(checkpoints: dict[int, Path]) -> dict[str, Any]:
    try:
        return read_state(checkpoints[max(checkpoints)])["state"] if checkpoints else {}
    except (Damaged, OSError):
        return {}


def _saved(side: _Side) -> str:
    return ", ".join(map(str, list(side.checkpoints)[-5:])) or "none"


def _compare_checkpoints(left: _Side, right: _Side) -> tuple[int | None, dict[str, Any] | None]:
    """The last step at which they are equal, and the first difference."""
    pairs = [(step, step) for step in left.checkpoints if step in right.checkpoints]
    if is_checkpoint(left.path) and is_checkpoint(right.path):
        pairs = list(zip(left.checkpoints, right.checkpoints, strict=True))
    same_at = None
    for left_step, right_step in pairs:
        try:
            tensor = _first_difference(left.read(left_step), right.read(right_step))
        except Damaged as damage:
            log.warning(f"{damage}; that step is left out")
            continue
        if tensor:
            return same_at, {"step": max(left_step, right_step), **tensor}
        same_at = min(left_step, right_step)
    return same_at, None


def _steps_of_unequal_loss(left: _Side, right: _Side) -> list[int]:
    """A logged loss is a mean, so it tells something only where both cover the same steps."""
    window, other = (side.config.get("log", {}).get("window", 1) for side in (left, right))
    if window != other:
        return []
    starts = {side.record.get("from", {}).get("step", 0) for side in (left, right)}
    first = max(starts) + window if len(starts) > 1 else 0
    return [step for step, loss in left.losses.items() if step >= first and right.losses.get(step, loss) != loss]


def _first_difference(a: Checkpoint, b: Checkpoint) -> dict[str, Any] | None:
    for left, right in zip(_tensors(a), _tensors(b), strict=True):
        names = sorted(left.keys() | right.keys(), key=in_natural_order)
        unequal = [name for name in names if not _same_bits(left.get(name), right.get(name))]
        if unequal:
            name = unequal[0]
            counts = {"tensors_differing": len(unequal), "tensors": len(names)}
            return {"name": name, **_measure(left.get(name), right.get(name)), **counts}
    return None


def _tensors(checkpoint: Checkpoint) -> Iterator[Mapping[str, Tensor]]:
    """In the order in which they are compared: the weights, their moving averages, and the optimiser's state."""
    yield checkpoint.model
    yield LazyTensors({f"{name}.ema": entry for name, entry in lazy(checkpoint.ema).entries.items()})
    states = {name: lazy(state).entries for name, state in checkpoint.optimizer.items()}
    yield LazyTensors({f"{name} ({key})": entry for name, state in states.items() for key, entry in state.items()})


def _form(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _same_bits(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and _form(a) == _form(b) and torch.equal(bytes_of(a), bytes_of(b))


def _measure(a: Tensor | None, b: Tensor | None) -> dict[str, Any]:
    """`relative` is the largest difference over the largest entry: about 1e-7 if only fp32 rounding differs."""
    if a is None or b is None or _form(a) != _form(b):
        return {"difference": f"{_form(a)} against {_form(b)}", "largest": None, "relative": None}
    count, largest, scale = 0, torch.zeros((), dtype=torch.float64), 0.0
    wide = torch.complex128 if a.is_complex() else torch.float64
    for left, right in zip(pieces(a), pieces(b), strict=True):
        unequal = (bytes_of(left) != bytes_of(right)).view(len(left), -1).any(1)
        left, right = left.to(wide), right.to(wide)
        count += int(unequal.sum())
        largest = largest.maximum((left - right).abs().where(unequal, 0).max())
        scale = max(scale, float(torch.maximum(left.abs(), right.abs()).nan_to_num(0, 0).max()))
    text = f"{count:,} of {a.numel():,} entries differ"
    if not largest.isfinite():
        return {"difference": f"{text}, and not all are finite", "largest": None, "relative": None}
    relative = float(largest / scale) if scale else 0.0
    text += f", by up to {float(largest):.3g} ({relative:.2g} of the largest entry)"
    return {"difference": text, "largest": float(largest), "relative": relative}


def _causes(left: _Side, right: _Side) -> Iterator[str]:
    if is_checkpoint(left.path) and is_checkpoint(right.path) and left.checkpoints.keys() != right.checkpoints.keys():
        yield f"step: {_saved(left)} against {_saved(right)}"
    yield from differences(_recipe(left.config), _recipe(right.config))
    records = left.record, right.record
    if all(records) and len({record.get("data", {}).get("train") for record in records}) > 1:
        yield "data: the content of the training data differs"
    if all(records) and records[0].get("from") != records[1].get("from"):
        yield f"start: {_origin(records[0])} against {_origin(records[1])}"
    yield from _section_differences(left, right, "compute")
    if not all(side.config.get("compute", {}).get("exact", True) for side in (left, right)):
        yield from (f"{line}, with compute.exact off" for line in _section_differences(left, right, "layout"))
    machines = [side.state.get("machine", {}) for side in (left, right)]
    if all(machines):
        yield from differences(*({name: machine.get(key) for key, name in _MACHINE.items()} for machine in machines))


def _origin(record: dict[str, Any]) -> str:
    origin = record.get("from")
    return f"--from step {origin['step']} (weights {origin['weights_sha256'][:8]})" if origin else "step 0"


def _recipe(config: dict[str, Any]) -> dict[str, Any]:
    """From the stored values as they are, so that runs of other releases, or of code that is not here, compare too."""
    data = {key: value for key, value in config.get("data", {}).items() if key not in DATA_PLACES}
    return {key: config.get(key) for key in RECIPE_KEYS} | {"data": data}


def _section_differences(left: _Side, right: _Side, section: str) -> list[str]:
    return differences(*({section: side.config.get(section, {})} for side in (left, right)))
