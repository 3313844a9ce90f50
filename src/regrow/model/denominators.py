"""What PyTorch's own losses divide by, found by watching them on a few micro-batches.

A step's loss is the mean over the whole batch only if each micro-batch's mean is weighted by its true denominator. With
class weights that is the sum of the targets' weights, and with an `ignore_index` it leaves those targets out.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
_SAME_HINT = "or set batch.micro to batch.size"


@dataclass(frozen=True, eq=False)
class Denominator:
    """A loss's denominator as a function of a micro-batch's target, so that it is known before the forward pass."""

    part: int
    """Which of the target's tensors holds the class labels or, without an `ignored`, the elements' weights."""
    ignored: int | None = None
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
        return tensor if self.ignored is None else tensor[tensor != self.ignored].long()


@dataclass(frozen=True)
class LossCall:
    """One call of one of PyTorch's losses. `scored` is what its denominator is made of, unless that is its size."""

    name: str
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
        if func in _BY_CLASS + _BY_ELEMENT and not result.ndim:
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
    """A micro-batch's target, and the calls that made each term of its loss."""

    target: Any
    calls: Mapping[str, Sequence[LossCall]]


def find_denominators(trials: Sequence[Trial], *, split: bool) -> dict[str, Denominator]:
    """That of each term which has one. With `split` batches, a term whose whole mean cannot be had is refused."""
    found = {}
    for term in trials[0].calls:
        calls = [trial.calls.get(term, ()) for trial in trials]
        each = [_denominator_of(same, trials) for same in zip(*calls, strict=False)]
        what = "the loss" if term == "loss" else f"the loss's term {term!r}"
        if split and any(call.summed for call in calls[0]):
            raise InputError(f"{what} is a sum, so the update would depend on batch.micro; give reduction='mean'")
        lost = [call for call, its in zip(calls[0], each, strict=False) if not its and _is_weighted(call)]
        if split and lost:
            raise InputError(
                f"{what} calls {lost[0].name} with weights that do not follow from the target alone, so the update "
                f"would depend on batch.micro; give Task.count, with the sum of a micro-batch's weights, {_SAME_HINT}"
            )
        if split and not _in_proportion(each, trials):
            raise InputError(
                f"{what} adds up means over different numbers of items, so the update would depend on batch.micro; "
                f"return them as a dict of terms from Task.loss, give Task.count, {_SAME_HINT}"
            )
        if known := next(filter(None, each), None):
            found[term] = known
    return found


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
    name, weight, target = func.__name__, given.get("weight"), given["target"].detach().cpu().flatten()
    weight = None if weight is None else weight.detach().cpu()
    if given["reduction"] != "mean":
        return LossCall(name, summed=given["reduction"] == "sum")
    if func in _BY_CLASS and not target.is_floating_point():
        ignored, weights = given["ignore_index"], None if weight is None else weight.to(torch.float64, copy=True)
        return LossCall(name, False, target[target != ignored].long(), ignored, weights)
    weighted = weight is not None and func in _DIVIDED_BY_WEIGHTS and not _same_in_every_row(weight)
    return LossCall(name, False, weight.flatten() if weight is not None and weighted else None)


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
            if all(
                _equal(candidate.scored(trial.target), call.scored) for trial, call in zip(trials, calls, strict=True)
            ):
                return candidate
    return None


def _in_proportion(denominators: Sequence[Denominator | None], trials: Sequence[Trial]) -> bool:
    """Whether one weight for each micro-batch can serve all of a term's means. One that has none counts the rows."""
    if len(denominators) < 2 or not any(denominators):
        return True
    rows = [len(tensors_in(trial.target)[0]) for trial in trials]
    sizes = torch.tensor([[each.of(trial.target) for trial in trials] if each else rows for each in denominators])
    shares = sizes.double() / sizes.sum(1, keepdim=True)
    return shares.allclose(shares[:1], equal_nan=True)


def _equal(left: Tensor | None, right: Tensor | None) -> bool:
    return left is right if left is None or right is None else left.double().equal(right.double())
