"""`save_pretrained` of transformers writes dense weights, which is all that `from_pretrained` can load.

It has no hook, and a layer does not know the model that holds it, so the method itself is wrapped. A model without
converted layers is saved as before.
"""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from regrow.sparse.pattern import Grid
from regrow.sparse.zeros import occupied


def wrap_save_pretrained() -> None:
    """Once, and only in a program that has imported a transformers model."""
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(base.save_pretrained, "writes_dense_weights"):
        return
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        modules = model.named_modules(remove_duplicate=False)
        layers = {name: module for name, module in modules if getattr(module, "_dense_class", None)}
        if not layers:
            return save(model, *args, **kwargs)
        call = inspect.signature(save).bind(model, *args, **kwargs)
        state = call.arguments.get("state_dict")
        call.arguments["state_dict"] = _with_dense_weights(model.state_dict() if state is None else state, layers)
        return save(*call.args, **call.kwargs)

    vars(save_pretrained)["writes_dense_weights"] = True
    base.save_pretrained = save_pretrained


def _with_dense_weights(state: Mapping[str, Tensor], layers: Mapping[str, Any]) -> dict[str, Tensor]:
    """A connection whose weight is 0, as a new one's is, is written as -0, so that `pattern_in` finds it again."""
    dense = dict(state)
    for name, layer in layers.items():
        if f"{name}.values" in dense:
            values, positions = dense.pop(f"{name}.values").detach().cpu(), dense.pop(f"{name}.positions").cpu()
            weight = layer._grid.to_dense(values.masked_fill(values == 0, -0.0), positions)
            dense[f"{name}.weight"] = weight.T.contiguous() if layer._transposed else weight
    return dense


def pattern_in(weight: Tensor, grid: Grid, count: int) -> Tensor | None:
    """The positions of a dense weight's blocks, if it has just `count`. `Trainer` resumes from such weights."""
    if weight.shape != grid.shape or weight.is_meta:
        return None
    if len(positions := occupied(grid, weight != 0)) < count:
        positions = occupied(grid, (weight != 0) | torch.signbit(weight))
    return positions if len(positions) == count else None
