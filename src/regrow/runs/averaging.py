"""The mean of several checkpoints' weights."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.runs.checkpoint import Checkpoint


def shares(count: int, decay: float | None) -> list[float]:
    """Each checkpoint's part, oldest first. An exponential average starts from the oldest."""
    if decay is None:
        return [1 / count] * count
    return [decay ** (count - 1 - index) * (1 - decay if index else 1) for index in range(count)]


def average_weights(checkpoints: Iterable[Checkpoint], parts: Sequence[float], last: Checkpoint) -> dict[str, Tensor]:
    """Summed in float64, with one checkpoint in memory at a time. Integers, patterns among them, are `last`'s."""
    sums = {name: torch.zeros_like(t, dtype=torch.float64) for name, t in last.model.items() if t.is_floating_point()}
    layers = [alias for name, layer in last.sparse.items() for alias in (name, *layer["aliases"])]
    positions_of = {f"{layer}.values".lstrip("."): f"{layer}.positions".lstrip(".") for layer in layers}
    for checkpoint, part in zip(checkpoints, parts, strict=True):
        if _shapes(checkpoint) != _shapes(last) or checkpoint.sparse != last.sparse:
            raise InputError(f"{checkpoint.path} and {last.path} hold different models; average one run's checkpoints")
        for name, total in sums.items():
            tensor = checkpoint.model[name]
            if key := positions_of.get(name):
                tensor = _at(last.model[key], tensor, checkpoint.model[key])
            total.add_(tensor, alpha=part)
    return {name: sums[name].to(tensor.dtype) if name in sums else tensor for name, tensor in last.model.items()}


def _at(wanted: Tensor, values: Tensor, positions: Tensor) -> Tensor:
    """The blocks at the `wanted` positions, which are zero where this checkpoint had none."""
    slots = torch.searchsorted(positions, wanted).clamp_(max=len(positions) - 1)
    return values[slots].masked_fill_((positions[slots] != wanted)[:, None, None], 0)


def _shapes(checkpoint: Checkpoint) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in checkpoint.model.items()}
