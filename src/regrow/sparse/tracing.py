"""How a compiled graph finds a layer's pattern of the moment, so that a new pattern needs no new graph."""

import itertools
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakMethod

import torch
from torch import Tensor

from regrow.sparse.kernels import Plan

_serials = itertools.count()
_planners: dict[int, WeakMethod[Callable[[], Plan]]] = {}


class TracedPlan(NamedTuple):
    """What is read of a `Plan` outside the operators. Only the ticket differs from one pattern to the next."""

    ticket: Tensor
    out_features: int
    in_features: int
    values_shape: tuple[int, ...]


def enrol(planner: Callable[[], Plan]) -> Tensor:
    """A key by which a graph can call this method of a layer, for as long as the layer lives."""
    serial, planners = next(_serials), _planners
    planners[serial] = WeakMethod(planner, lambda _: planners.pop(serial))
    return torch.tensor(serial, device="cpu")


def _current_ticket(key: Tensor, positions: Tensor) -> Tensor:
    """`positions` is not read. It tells the compiler what the result depends on."""
    planner = _planners[int(key)]()
    assert planner is not None
    return planner().ticket.clone()


_library = torch.library.Library("regrow", "FRAGMENT")
_library.define("current_ticket(Tensor key, Tensor positions) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
_library.impl("current_ticket", _current_ticket, "CompositeExplicitAutograd")
current_ticket = torch.ops.regrow.current_ticket.default
torch.library.register_fake(current_ticket, lambda key, positions: torch.empty_like(key), lib=_library)
