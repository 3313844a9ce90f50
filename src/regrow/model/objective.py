"""A task's loss, count and metrics, with their defaults filled in and their answers checked."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.numbers import Number, number
from regrow.base.task import Task
from regrow.data.batches import MicroBatch
from regrow.model.denominators import Denominator
from regrow.model.metric_sums import MetricSums

IGNORED = -100
TEACHER = "teacher"
_EVERY_TERM = ""

Counts = dict[str, float]
"""How many items each term of the loss covers. The count of the terms that are not named has an empty name."""


@dataclass(frozen=True)
class Objective:
    """`shifted` says that the model's own loss never scores a row's first label, as in a causal language model."""

    task: Task
    shifted: bool = False
    denominators: Mapping[str, Denominator] = field(default_factory=dict)
    """What PyTorch's own losses divide by, for each term. They are used if there is no `Task.count`."""

    def counts(self, batch: MicroBatch) -> Counts:
        """Known before the forward pass, so that each term can be weighted by its share of the whole step."""
        if self.task.count is not None:
            counted = self.task.count(batch.target)
            named = counted if isinstance(counted, Mapping) else {_EVERY_TERM: counted}
            return {name: _count(count, "Task.count") for name, count in named.items()}
        known: Counts = {term: denominator.of(batch.target) for term, denominator in self.denominators.items()}
        if not is_labels(batch.target):
            return known | {_EVERY_TERM: batch.rows}
        labels = batch.target[..., 1:] if self.shifted else batch.target
        return known | {_EVERY_TERM: int(np.count_nonzero(labels.numpy(force=True) != IGNORED))}

    def terms(self, output: Any, target: Any) -> dict[str, Tensor]:
        """The terms of the loss, each a mean over the micro-batch."""
        loss = self.task.loss(output, target) if self.task.loss is not None else _own_loss(output)
        terms = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.numel() != 1:
                found = f"has shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"is a {type(term).__name__}"
                what = "the loss" if name == "loss" else f"the loss's term {name!r}"
                raise InputError(f"{what} {found}; return the mean over the micro-batch, as a tensor of one element")
        return terms

    def loss_sums(self, batch: MicroBatch, terms: Mapping[str, Tensor], counts: Counts) -> MetricSums:
        """The micro-batch's part of the reported loss, and its size in the task's unit."""
        size = batch.rows if self.task.unit == "samples" else counts.get(_EVERY_TERM, sum(counts.values()))
        sums: MetricSums = {("items", ""): (0.0, size)}
        for name, term in terms.items():
            if count := count_of(counts, name):  # the mean of nothing is NaN, and NaN times 0 is NaN
                sums["loss", name] = (number(term) * count, count)
        return sums

    def metrics(self, output: Any, target: Any) -> MetricSums:
        if self.task.metrics is None:
            return {}
        with torch.no_grad():
            found = self.task.metrics(output, target)
        if not isinstance(found, Mapping) or not all(map(_is_pair, found.values())):
            raise InputError("Task.metrics must return {name: (sum, count)}, so that micro-batches can be added up")
        return {
            ("metric", name): (_unread(value, _number), size)
            for name, (value, count) in found.items()
            if isinstance(size := _unread(count, _count), Tensor) or size
        }


def count_of(counts: Counts, term: str) -> float:
    if term not in counts:
        if _EVERY_TERM in counts:
            return counts[_EVERY_TERM]
        if term == TEACHER:  # it covers what the task's first term does
            return next(iter(counts.values()))
        raise InputError(f"Task.count gives counts for {', '.join(counts)}, but none for the loss's term {term!r}")
    return counts[term]


def sum_counts(parts: Iterable[Counts]) -> Counts:
    """Rounded once, so the order of the parts does not matter."""
    parts = list(parts)
    names = {name: None for part in parts for name in part}
    return {name: math.fsum(part.get(name, 0) for part in parts) for name in names}


def is_labels(target: Any) -> bool:
    return isinstance(target, Tensor) and not (
        target.is_floating_point() or target.is_complex() or target.dtype == torch.bool
    )


@torch.no_grad()
def shifts_labels(task: Task, batch: MicroBatch, forward: Callable[[Any], Any]) -> bool:
    """Whether the model's own loss heeds a row's last label but not its first.

    Asking the model is surer than going by its name: some models called causal expect labels that are already shifted.
    """
    labels = batch.target
    if task.loss or task.count or not (isinstance(batch.inputs, Mapping) and is_labels(labels) and labels.ndim == 2):
        return False

    def loss_with_ones_at(columns: list[int]) -> Tensor:
        changed = torch.zeros_like(labels)
        changed[:, columns] = 1
        return _own_loss(forward({**batch.inputs, "labels": changed}))

    plain, first, last = map(loss_with_ones_at, ([], [0], [-1]))
    return isinstance(plain, Tensor) and plain.equal(first) and not plain.equal(last)


def _own_loss(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise InputError(
            "the task has no loss, and the model's output has no `loss` either; give Task(loss=...), or put `labels` "
            "in the items of a model that computes its own"
        )
    return loss


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _unread(value: Any, check: Callable[[Any, str], float]) -> Number:
    """Part of a metric. One on a GPU stays there."""
    on_gpu = isinstance(value, Tensor) and not value.is_cpu and value.numel() == 1
    return number(value) if on_gpu else check(value, "Task.metrics")


def _number(value: Any, source: str) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{source} must give single numbers, but gave {value!r:.80}") from None


def _count(value: Any, source: str) -> float:
    count = _number(value, source)
    if not 0 <= count < math.inf:
        raise InputError(f"{source} gave a count of {count:g}; a count is a finite number, zero or more")
    return count
