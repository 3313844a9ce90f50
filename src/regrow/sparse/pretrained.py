"""`save_pretrained` of transformers writes what `from_pretrained` can load: dense weights for its dense layers.

It has no hook, and a layer does not know the model that holds it, so the method itself is wrapped. A model without
sparse layers is saved as before.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from regrow.sparse.int8 import require_floats
from regrow.sparse.pattern import Grid
from regrow.sparse.sharded import remove_spare_slots
from regrow.sparse.zeros import occupied


def wrap_save_pretrained() -> None:
    """Once, and only in a program that has imported a transformers model."""
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(base.save_pretrained, "writes_dense_weights"):
        return
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        require_floats(model, "save_pretrained")
        if not _sparse_layers(model):
            return save(model, *args, **kwargs)
        call = inspect.signature(save).bind(model, *args, **kwargs)
        state = call.arguments.get("state_dict")
        call.arguments["state_dict"] = _with_dense_weights(model.state_dict() if state is None else state, model)
        return save(*call.args, **call.kwargs)

    vars(save_pretrained)["writes_dense_weights"] = True
    base.save_pretrained = save_pretrained


def _sparse_layers(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules(remove_duplicate=False) if hasattr(each, "_dense_class")}


def _built_sparse(model: Any) -> set[str] | None:
    """The layers that the model's own `__init__` makes sparse, or None if its config is not enough to call that."""
    if type(model).__module__.startswith("transformers."):
        return set()
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):  # as `from_pretrained` builds it
            return set(_sparse_layers(type(model)(copy.deepcopy(model.config))))
    except Exception:  # whatever the constructor does, the model must be saved
        return None


def _with_dense_weights(state: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A connection whose weight is 0, as a new one's is, is written as -0, so that `pattern_in` finds it again."""
    dense, built_sparse = dict(state), _built_sparse(model)
    take = dense.__getitem__ if built_sparse is None else dense.pop  # in doubt, both forms are written
    for name, layer in _sparse_layers(model).items():
        if f"{name}.values" in dense and name not in (built_sparse or ()):
            remove_spare_slots(dense, f"{name}.")
            values, positions = take(f"{name}.values").detach().cpu(), take(f"{name}.positions").cpu()
            weight = layer._grid.to_dense(values.masked_fill(values == 0, -0.0), positions)
            dense[f"{name}.weight"] = weight.T.contiguous() if layer._transposed else weight
    return dense


def pattern_in(weight: Tensor, grid: Grid, count: int, *, or_fewer: bool = False) -> Tensor | None:
    """The positions of a dense weight's blocks, if it has just `count`. `Trainer` resumes from such weights."""
    if weight.shape != grid.shape or weight.is_meta:
        return None
    if len(positions := occupied(grid, weight != 0)) < count:
        positions = occupied(grid, (weight != 0) | torch.signbit(weight))
    return positions if len(positions) == count or (or_fewer and 0 < len(positions) < count) else None
