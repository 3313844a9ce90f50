"""The state that a PyTorch optimiser keeps for each weight, which has to follow its weight when the pattern changes."""

import gc

import torch
from torch import Tensor
from torch.optim import Optimizer

from regrow.base.dtensor import editing
from regrow.base.errors import InputError

_HINT = "give the sparse layers an optimiser whose state is per weight, such as AdamW or SGD, or a static pattern"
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


def holds(optimizer: Optimizer, values: Tensor) -> bool:
    return any(p is values for group in optimizer.param_groups for p in group["params"])


def living_optimizers() -> list[Optimizer]:
    """All in this process. A parameter has no reference to its optimiser, so the garbage collector is asked."""
    return [found for found in gc.get_objects() if issubclass(type(found), Optimizer) and "state" in vars(found)]


def per_weight_state(optimizer: Optimizer, values: Tensor) -> dict[str, Tensor]:
    """The state that is shaped like `values`. The rest must be single numbers, such as a step count."""
    found = {}
    for key, state in optimizer.state.get(values, {}).items():
        if isinstance(state, Tensor) and state.shape == values.shape:
            found[key] = state
        elif not (state.numel() == 1 if isinstance(state, Tensor) else isinstance(state, int | float | str | None)):
            raise InputError(
                f"{type(optimizer).__name__} keeps {key!r}, which is neither one number nor one for each weight, "
                f"so it cannot follow a change of pattern; {_HINT}"
            )
    return found


def start_grown(optimizer: Optimizer, values: Tensor, grown: Tensor) -> None:
    """Set the state that does not start at 0, at these indices. A step size of 0 would stop Rprop for good."""
    state = optimizer.state.get(values)
    if state and isinstance(optimizer, torch.optim.Rprop):
        group = next(group for group in optimizer.param_groups if any(p is values for p in group["params"]))
        with editing(state["step_size"]) as sizes:
            sizes[grown] = float(group["lr"])
    elif state and isinstance(optimizer, torch.optim.Adagrad):
        with editing(state["sum"]) as sums:
            sums[grown] = optimizer.defaults["initial_accumulator_value"]
