"""A `forward` that takes the fused form where that gives the same, and the model's own everywhere else."""

import logging
import threading
from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from regrow.model.hub.fused.families import FAMILIES
from regrow.model.hub.fused.plan import Plan
from regrow.sparse.int8 import Int8Linear
from regrow.sparse.kernels import cpu
from regrow.sparse.linear import SparseLinear

_planning = threading.RLock()
_TABLES = attrgetter("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_TRAINING, _LEARNS, _VERSION = attrgetter("training"), attrgetter("requires_grad"), attrgetter("_version")

log = logging.getLogger("regrow")


def fuse(model: nn.Module) -> None:
    """For each transformers model in it that has sparse or int8 layers. The work is done at its first call."""
    for module in model.modules():
        kind = type(module)
        is_known = kind.__name__ in FAMILIES and kind.__module__.startswith("transformers.models.")
        if is_known and any(isinstance(layer, Int8Linear | SparseLinear) for layer in module.modules()):
            vars(module).setdefault("forward", FusedForward(module))


class _Snapshot:
    """A model as it was when its plan was made. Asking whether it still is takes a few microseconds for each layer."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [*model.modules()]
        self.tables = [table for module in self.modules for table in _TABLES(module)]
        self.entries = [*chain.from_iterable(map(dict.values, self.tables))]  # held, so that no id is used again
        self.attributes = [*map(vars, self.modules[1:])]  # a `forward` that is set would be one more
        self.parameters = [*model.parameters()]
        self.tensors = [*self.parameters, *model.buffers()]
        self.versioned = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self.stamp = self._stamp()

    def _stamp(self) -> list[object]:
        return [
            *map(len, self.tables),
            *map(len, self.attributes),
            *map(id, chain.from_iterable(map(dict.values, filter(None, self.tables)))),
            *map(type, self.modules),
            *map(Tensor.data_ptr, self.tensors),
            *map(_VERSION, self.versioned),
        ]

    def is_current(self) -> bool:
        return self._stamp() == self.stamp

    def is_learning(self) -> bool:
        return any(map(_TRAINING, self.modules)) or (torch.is_grad_enabled() and any(map(_LEARNS, self.parameters)))


class FusedForward:
    """Calls from several threads are safe. A change to the model, such as a hook or new weights, makes a new plan."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._planned: tuple[_Snapshot, Plan | None] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own, whose signature transformers inspects."""
        return MethodType(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plan = self.plan()
        output = plan and plan(args, kwargs)
        return self.__wrapped__(*args, **kwargs) if output is None else output

    def plan(self) -> Plan | None:
        """None if the model is to run layer by layer just now."""
        if not cpu.is_usable() or self.model.training or torch.is_autocast_enabled("cpu"):
            return None
        if nn.modules.module._has_any_global_hook():
            return None
        if not ((planned := self._planned) and planned[0].is_current()):
            with _planning:
                if not ((planned := self._planned) and planned[0].is_current()):
                    if _Snapshot(self.model).is_learning():
                        return None
                    plan = self._new_plan()
                    planned = self._planned = _Snapshot(self.model), plan
        return None if planned[0].is_learning() else planned[1]

    def _new_plan(self) -> Plan | None:
        name = type(self.model).__name__
        try:
            return Plan(self.model, FAMILIES[name])
        except Exception as error:  # a model of another structure may fail in any way
            log.info("This %s runs layer by layer: %s.", name, error)
            return None

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "_planned": None}
