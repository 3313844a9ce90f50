"""Finding a layer's plan of the moment where that is not one comparison: on a GPU, and in a compiled graph.

Only the content of `positions` tells whether a plan still holds: DDP rewrites every buffer at every step, and a
collective or a write through `.data` leaves a tensor's version as it was. But the host must wait for a GPU to learn the
content. So the first layer of a pass compares for all the layers that followed it last time, and each of them uses its
answer once, when it is called.

A compiled graph asks for the plan through an operator, so that a new pattern needs no new graph.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from regrow.sparse.kernels import Plan
from regrow.sparse.kernels.ops import define


class _Layer(Protocol):
    positions: Tensor
    _planned: Plan | None

    def _plan(self) -> Plan: ...


class _Stamp:
    """Tells, without reading it, that a tensor has not been replaced, moved or written to in the ordinary way."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._state = weakref.ref(tensor), self._state_of(tensor)

    def fits(self, tensor: Tensor) -> bool:
        return self._tensor() is tensor and self._state == self._state_of(tensor)

    @staticmethod
    def _state_of(tensor: Tensor) -> tuple[int, int]:
        return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


# For each device, its layers in the order of their first calls, each with the answer that it has not used yet.
_answers: dict[torch.device, WeakKeyDictionary[_Layer, _Stamp | None]] = defaultdict(WeakKeyDictionary)
_trusted: list[WeakKeyDictionary[_Layer, _Stamp]] = []


@contextmanager
def trusting_versions() -> Iterator[None]:
    """For a loop that writes to `positions` only in the ordinary way, as ours does. Its host then never waits."""
    _trusted.append(WeakKeyDictionary())
    try:
        yield
    finally:
        _trusted.pop()


def fits_plan(layer: _Layer) -> bool:
    """Whether the layer has a plan, and its positions are the plan's."""
    if _trusted:  # the caller makes a new plan whenever the answer is no
        stamp, _trusted[-1][layer] = _trusted[-1].get(layer), _Stamp(layer.positions)
        return stamp is not None and stamp.fits(layer.positions) and _is_comparable(layer)
    answers = _answers[layer.positions.device]
    answer = answers.setdefault(layer, None)
    answers[layer] = None
    if not _is_comparable(layer):
        return False
    if (answer is not None and answer.fits(layer.positions)) or _repeats_a_pass(layer.positions):
        return True

    order, compared = list(answers), [layer]
    for later in order[order.index(layer) + 1 :]:
        unused = answers[later]
        idle = unused is not None and unused.fits(later.positions)
        if idle or later.positions.device != layer.positions.device:
            del answers[later]  # it was not called in the last pass, so its answer would go stale
        elif _is_comparable(later):
            compared.append(later)
    own, *others = _equal([(each._planned.positions, each.positions) for each in compared if each._planned])
    for later, equal in zip(compared[1:], others, strict=True):
        answers[later] = _Stamp(later.positions) if equal else None
    return own


def _is_comparable(layer: _Layer) -> bool:
    plan, positions = layer._planned, layer.positions
    return plan is not None and (plan.positions.shape, plan.positions.device) == (positions.shape, positions.device)


def _repeats_a_pass(positions: Tensor) -> bool:
    """Recomputation in a backward pass needs the forward's plan. A CUDA graph is captured after a warm-up."""
    return torch._C._current_graph_task_id() >= 0 or (positions.is_cuda and torch.cuda.is_current_stream_capturing())


def _equal(pairs: list[tuple[Tensor, Tensor]]) -> list[bool]:
    equal = torch.stack([(planned == positions).all() for planned, positions in pairs])
    return [True] * len(pairs) if equal.is_meta else equal.tolist()


_serials = itertools.count()
_layers: WeakValueDictionary[int, _Layer] = WeakValueDictionary()


class TracedPlan(NamedTuple):
    """What is read of a `Plan` outside the operators. Only the id differs from one pattern to the next."""

    pattern_id: Tensor
    out_features: int
    in_features: int
    values_shape: tuple[int, ...]


def enrol(layer: _Layer) -> Tensor:
    """A key by which a graph can ask a layer for its plan, for as long as the layer lives."""
    serial = next(_serials)
    _layers[serial] = layer
    return torch.tensor(serial, device="cpu")


def living_layers() -> list[_Layer]:
    return list(_layers.values())


def _current_pattern_id(key: Tensor, values: Tensor) -> Tensor:
    """`values` change with the pattern, and are not read. They tell the compiler what the result depends on."""
    return _layers[int(key)]._plan().pattern_id.clone()


def _current_positions(key: Tensor, values: Tensor) -> Tensor:
    """For a graph that builds the dense weight. It cannot take the `CopiedPositions` of a copied layer."""
    return _layers[int(key)]._plan().positions.to(torch.int64, copy=True)


# The operator keeps the name under which exported graphs hold it.
current_pattern_id = define(
    "current_ticket(Tensor key, Tensor values) -> Tensor", _current_pattern_id, lambda key, _: torch.empty_like(key)
)
current_positions = define(
    "current_positions(Tensor key, Tensor values) -> Tensor",
    _current_positions,
    lambda key, values: values.new_empty(values.shape[0], dtype=torch.int64),
)
