"""`model.keep_layers`: a pretrained transformer with fewer layers."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensors
from regrow.model.hub.weights import lazy_state, load_state
from regrow.sparse.stored import describe, restore

_LEAVE_OUT = "leave out model.keep_layers"


def kept_layers(total: int, count: int) -> list[int]:
    """The first layer, the last, and the rest evenly spaced. A single one is the first."""
    gaps = max(count - 1, 1)
    return [(2 * index * (total - 1) + gaps) // (2 * gaps) for index in range(count)]


def with_fewer_layers(model: Any, count: int, build: Callable[[Any], Any], label: str) -> Any:
    """A model with `count` of these layers, sparse or dense. `build(config)` makes an untrained one.

    It is built anew from its config, as a checkpoint's is, since a layer may depend on its place in the stack.
    """
    total = getattr(model.config, "num_hidden_layers", None)
    stacks = [name for name, part in model.named_modules() if isinstance(part, nn.ModuleList) and len(part) == total]
    stacks = [name for name in stacks if not any(name.startswith(f"{outer}.") for outer in stacks)]
    if total is None or len(stacks) != 1:
        raise InputError(f"{label} is a {model.config.model_type} model, with no single stack of layers; {_LEAVE_OUT}")
    if count > total:
        raise InputError(f"model.keep_layers is {count}, and {label} has only {total}; give {total} or fewer")
    if count == total:
        return model
    kept, prefix, config = kept_layers(total, count), f"{stacks[0]}.", copy.deepcopy(model.config)
    for name, value in vars(model.config).items():
        if isinstance(value, list) and len(value) == total and ("layer" in name or "window" in name):
            setattr(config, name, [value[index] for index in kept])  # such as each layer's kind of attention
    config.num_hidden_layers = count

    def renumbered(by_name: Mapping[str, Any]) -> dict[str, Any]:
        found = {name: value for name, value in by_name.items() if not name.startswith(prefix)}
        for new, old in enumerate(kept):
            inside = (name for name in by_name if name.startswith(f"{prefix}{old}."))
            found |= {name.replace(f"{prefix}{old}.", f"{prefix}{new}.", 1): by_name[name] for name in inside}
        return found

    smaller = build(config)
    restore(smaller, renumbered(dict(describe(model))))
    try:
        load_state(smaller, LazyTensors(renumbered(lazy_state(model).entries)))
    except RuntimeError:
        raise InputError(f"the layers of {label} differ, so that they cannot change places; {_LEAVE_OUT}") from None
    smaller._untrained_layers = model._untrained_layers
    return smaller.train(model.training)
