"""The tensors in a pytree: tuples, lists, mappings and dataclasses, to any depth. Anything else in it is left alone."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor


def tensors_in(pytree: Any) -> list[Tensor]:
    """The tensors, in the order in which `map_tensors` visits them."""
    if isinstance(pytree, Tensor):
        return [pytree]
    return [tensor for _, part in parts_of(pytree) for tensor in tensors_in(part)]


def map_tensors(fn: Callable[[Tensor], Any], pytree: Any) -> Any:
    """A pytree of the same shape and types, with `fn(tensor)` in place of each tensor. The original is not changed."""
    if isinstance(pytree, Tensor):
        return fn(pytree)
    parts = {key: map_tensors(fn, part) for key, part in parts_of(pytree)}
    return _rebuild(pytree, parts) if parts else pytree


def parts_of(pytree: Any) -> Iterable[tuple[Any, Any]]:
    """The (key, value) pairs one level down, and none for what is not a container."""
    if isinstance(pytree, tuple | list):
        return enumerate(pytree)
    if isinstance(pytree, Mapping):  # before dataclasses, since transformers' ModelOutput is both
        return pytree.items()
    if dataclasses.is_dataclass(pytree) and not isinstance(pytree, type):
        return [(field.name, getattr(pytree, field.name)) for field in dataclasses.fields(pytree)]
    return ()


def _rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(like, tuple | list):
        return getattr(like, "_make", type(like))(list(parts.values()))
    if type(like) is dict:
        return parts
    if isinstance(like, dict | UserDict):
        rebuilt = copy.copy(like)  # keeps what a subclass holds beside its items
        for key, part in parts.items():
            rebuilt[key] = part
        return rebuilt
    if isinstance(like, Mapping):  # a shallow copy of any other mapping would share its items with the original
        try:
            return type(like)(parts)  # type: ignore[call-arg]
        except TypeError:
            return parts
    rebuilt = copy.copy(like)
    for name, part in parts.items():
        object.__setattr__(rebuilt, name, part)  # it may be frozen
    return rebuilt
