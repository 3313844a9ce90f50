"""Whether the `positions` of layers on a GPU are still those of their plans, with one wait for each pass of a model.

Only the content tells: DDP rewrites every buffer at every step, and a collective or a write through `.data` leaves a
tensor's version as it was. But the host must wait for the GPU to learn the content. So the first layer of a pass
compares for all those that came after it before, and each of them uses its answer up when it is called.
"""

import weakref
from collections import defaultdict
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from regrow.sparse.kernels import Plan


class _Layer(Protocol):
    positions: Tensor
    _planned: Plan | None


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


def fits_plan(layer: _Layer) -> bool:
    """Whether the layer has a plan, and its positions are the plan's."""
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
            del answers[later]  # it is no part of these passes, and its answer would grow old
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
