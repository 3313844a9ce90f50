"""What PyTorch's own losses divide by, found by watching them on a few micro-batches.

A step's loss is the mean over the whole batch only if each micro-batch's mean is weighted by its true denominator. With
class weights that is the sum of the targets' weights, and with an `ignore_index` it leaves those targets out.
"""

import inspect
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regrow.base.errors import InputError
from regrow.base.pytree import tensors_in

_BY_CLASS = (F.cross_entropy, F.nll_loss)
_BY_ELEMENT = (
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
)
_DIVIDED_BY_WEIGHTS = (F.mse_loss, F.l1_loss)  # the others divide by the number of elements, whatever their weights
_OTHERS = (F.kl_div, *(loss for name, loss in vars(F).items() if name.endswith("_loss") and name[0] != "_"))
_MASKED_VALUES = (math.nan, 0, -1, 255)  # that a user's own mask commonly leaves out

log = logging.getLogger("regrow")


@dataclass(frozen=True, eq=False)
class Denominator:
    """A loss's denominator as a function of a micro-batch's target, so that it is known before the forward pass."""

    part: int
    """Which of the target's tensors holds the class labels or, without an `ignored`, the elements' weights."""
    ignored: float | None = None
    shifted: bool = False
    """A row's first label is never scored, as in a causal language model."""
    class_weights: Tensor | None = None

    def of(self, target: Any) -> float:
        scored = self.scored(target)
        if self.ignored is None:
            return float(scored.double().sum())
        return len(scored) if self.class_weights is None else float(self.class_weights[scored].sum())

    def scored(self, target: Any) -> Tensor:
        tensor = tensors_in(target)[self.part].detach().cpu()
        tensor = (tensor[..., 1:] if self.shifted else tensor).flatten()
        return tensor if self.ignored is None else tensor[(tensor != self.ignored) & ~tensor.isnan()].long()


@dataclass(frozen=True)
class LossCall:
    """One call of a loss of PyTorch's. `size` is what it divides by, and `scored` the labels or weights behind it."""

    name: str
    size: float = math.nan
    summed: bool = False
    scored: Tensor | None = None
    ignored: int | None = None
    class_weights: Tensor | None = None


class WatchingLosses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._results: list[tuple[Tensor, LossCall]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (*_BY_CLASS, *_BY_ELEMENT, *_OTHERS) and not result.ndim:
            given = inspect.signature(func).bind(*args, **(kwargs or {}))
            given.apply_defaults()
            self._results.append((result, _described(func, given.arguments)))
        return result

    def calls_under(self, term: Tensor) -> list[LossCall]:
        """Those that went into a term. A sum is left out unless it is the whole term: its user may have divided it."""
        nodes = set(graph_under([term]))
        return [
            call for result, call in self._results if result is term or (result.grad_fn in nodes and not call.summed)
        ]


@dataclass(frozen=True)
class Trial:
    """A micro-batch's target, the count that it has by default, and the calls that made each term of its loss."""

    target: Any
    count: float
    calls: Mapping[str, Sequence[LossCall]]


def find_denominators(trials: Sequence[Trial], *, split: bool, resumed: bool) -> dict[str, Denominator]:
    """The denominator of each term that has one. With `split` batches, a term with no whole-batch mean is refused.

    A run that has `resumed` was begun before there was this check, and goes on as it began.
    """
    found = {}
    for term in trials[0].calls:
        calls = list(zip(*(trial.calls.get(term, ()) for trial in trials), strict=False))
        denominator, fault = _denominator_or_fault(calls, trials)
        if denominator:
            found[term] = denominator
        if fault and split:
            what = "the loss" if term == "loss" else f"the loss's term {term!r}"
            message = f"{what} {fault[0]}, so the update depends on batch.micro"
            if not resumed:
                raise InputError(f"{message}; {fault[1]}, or set batch.micro to batch.size")
            log.warning("%s", message)
    return found


def _denominator_or_fault(
    calls: Sequence[Sequence[LossCall]], trials: Sequence[Trial]
) -> tuple[Denominator | None, tuple[str, str] | None]:
    """`calls` has each of a term's calls in every trial. A fault is what is wrong, and what to do."""
    if any(call[0].summed for call in calls):
        return None, ("is a sum", "give reduction='mean'")
    if not (calls := [call for call in calls if not math.isnan(call[0].size)]):
        return None, None
    sizes = [each.size for each in calls[0]]
    if not all(_in_proportion([each.size for each in call], sizes) for call in calls):
        hint = "return them as a dict of terms, give Task.count"
        return None, ("adds up means over different numbers of items", hint)
    if exact := next(filter(None, (_denominator_of(call, trials) for call in calls)), None):
        return exact, None
    if not any(_is_weighted(call[0]) for call in calls):
        if _in_proportion([trial.count for trial in trials], sizes):
            return None, None
        for part, ignored in product(range(len(tensors_in(trials[0].target))), _MASKED_VALUES):
            if _in_proportion([Denominator(part, ignored).of(trial.target) for trial in trials], sizes):
                return Denominator(part, ignored), None
    return None, (
        f"calls {calls[0][0].name} on items or weights that do not follow from the target alone",
        "give Task.count, with what it divides by in a micro-batch",
    )


def graph_under(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """The nodes that backward from `outputs` would visit."""
    waiting, seen = [output.grad_fn for output in outputs], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def _described(func: Callable[..., Tensor], given: Mapping[str, Any]) -> LossCall:
    name, weight = func.__name__, given.get("weight")
    if given.get("reduction") != "mean" or func not in _BY_CLASS + _BY_ELEMENT:
        return LossCall(name, summed=given.get("reduction") == "sum")
    target, weight = given["target"].detach().cpu().flatten(), None if weight is None else weight.detach().cpu()
    if func in _BY_CLASS and not target.is_floating_point():
        ignored, weights = given["ignore_index"], None if weight is None else weight.to(torch.float64, copy=True)
        labels = target[target != ignored].long()
        size = len(labels) if weights is None else float(weights[labels].sum())
        return LossCall(name, size, False, labels, ignored, weights)
    if weight is not None and func in _DIVIDED_BY_WEIGHTS and not _same_in_every_row(weight):
        return LossCall(name, float(weight.double().sum()), False, weight.flatten())
    return LossCall(name, len(target))


def _same_in_every_row(weight: Tensor) -> bool:
    return weight.ndim > 1 and len(weight) > 1 and bool((weight == weight[:1]).all())


def _is_weighted(call: LossCall) -> bool:
    return call.class_weights is not None or (call.scored is not None and call.ignored is None)


def _denominator_of(calls: Sequence[LossCall], trials: Sequence[Trial]) -> Denominator | None:
    """The one that fits this call in every trial."""
    first = calls[0]
    if first.scored is None or not all(_equal(call.class_weights, first.class_weights) for call in calls):
        return None
    for part, tensor in enumerate(tensors_in(trials[0].target)):
        for shifted in (False, True) if tensor.ndim > 1 else (False,):
            candidate = Denominator(part, first.ignored, shifted, first.class_weights)
            if all(map(_equal, (candidate.scored(trial.target) for trial in trials), (call.scored for call in calls))):
                return candidate
    return None


def _in_proportion(left: Sequence[float], right: Sequence[float]) -> bool:
    same_shares = all(math.isclose(a * sum(right), b * sum(left)) for a, b in zip(left, right, strict=True))
    return same_shares and any(left) == any(right)


def _equal(left: Tensor | None, right: Tensor | None) -> bool:
    return left is right if left is None or right is None else left.double().equal(right.double())
