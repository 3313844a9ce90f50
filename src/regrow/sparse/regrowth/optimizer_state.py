"""The state that a PyTorch optimiser keeps for each weight, which has to follow its weight when the pattern changes."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from regrow.base.errors import InputError

_HINT = "use an optimiser whose state is per weight, such as AdamW or SGD, or method='static'"
# By name, so that other packages' versions of them count too.
_REFUSED = {
    "LBFGS": "keeps its history of all parameters as flat vectors",
    "Adafactor": "shares its statistics among the rows and columns of a matrix",
    "Muon": "orthogonalises whole matrices",
    "ZeroRedundancyOptimizer": "keeps each parameter's state on one rank only",
}


def require_movable_state(optimizer: Optimizer) -> None:
    """Refuse the optimisers that are known not to fit, before they have any state to show it."""
    for cls in type(optimizer).__mro__:
        if cls.__name__ in _REFUSED:
            raise InputError(f"{cls.__name__} {_REFUSED[cls.__name__]}, so it cannot follow a regrowth; {_HINT}")


def group_of(optimizer: Optimizer, values: Tensor) -> dict[str, Any] | None:
    return next((group for group in optimizer.param_groups if any(p is values for p in group["params"])), None)


def slots_of(optimizer: Optimizer, values: Tensor) -> dict[str, Tensor]:
    """The state that is shaped like `values`. The rest must be single numbers, such as a step count."""
    slots = {}
    for key, state in optimizer.state.get(values, {}).items():
        if isinstance(state, Tensor) and state.shape == values.shape:
            slots[key] = state
        elif not (state.numel() == 1 if isinstance(state, Tensor) else isinstance(state, int | float | str | None)):
            raise InputError(
                f"{type(optimizer).__name__} keeps {key!r}, which is neither one number nor one for each weight, "
                f"so it cannot follow a regrowth; {_HINT}"
            )
    return slots


def initial_values(optimizer: Optimizer, values: Tensor) -> dict[str, float]:
    """The slots that do not start at 0 for a new weight. With a step size of 0, Rprop would leave it at rest."""
    group = group_of(optimizer, values) or {}
    if isinstance(optimizer, torch.optim.Rprop):
        return {"step_size": float(group["lr"])}
    if isinstance(optimizer, torch.optim.Adagrad):
        return {"sum": optimizer.defaults["initial_accumulator_value"]}
    return {}
