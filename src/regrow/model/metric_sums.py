"""Sums with their counts, such as a loss or an accuracy, added over micro-batches in the one fixed order."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal

from regrow.base.numbers import Number
from regrow.base.ordered_sum import OrderedSum, Subtree, finish

Kind = Literal["loss", "metric", "items", "statistics"]
MetricSums = dict[tuple[Kind, str], tuple[Any, Any]]
"""`{(kind, name): (sum, count)}`. Each is a `Number`, but a sum of a batch norm's statistics is a float64 tensor."""


def add(left: MetricSums, right: MetricSums) -> MetricSums:
    """Add `right` into `left`."""
    for key, (value, count) in right.items():
        left[key] = (left[key][0] + value, left[key][1] + count) if key in left else (value, count)
    return left


def subtrees_of(by_micro: Mapping[int, MetricSums], share: range) -> list[Subtree[MetricSums]]:
    """All that can be added up from the sums of a contiguous share of the micro-batches."""
    summed = OrderedSum(add, share.start)
    for micro in share:
        summed.push(micro, by_micro.get(micro))
    return summed.subtrees


def total_across(by_rank: Sequence[Sequence[Subtree[MetricSums]]], pipeline_size: int) -> MetricSums:
    """The sum over all micro-batches, from the subtrees of every process. No two stages sum the same thing."""
    total: MetricSums = {}
    for process in range(pipeline_size):
        stage = finish(chain.from_iterable(by_rank[process::pipeline_size]), add)
        total |= stage or {}
    return total


def means(sums: MetricSums, kind: Kind) -> dict[str, Any]:
    return {name: value / count for (of, name), (value, count) in sums.items() if of == kind and count}


def scores(sums: MetricSums) -> dict[str, float]:
    """The mean loss, its terms if it has several, and the task's metrics. What counted nothing is left out."""
    named: dict[str, float] = {}
    for key, mean in sorted(means(sums, "loss").items()):
        term = key.partition("@")[0]  # a block's term ends in its index
        name = term if term.endswith("loss") else f"{term}_loss"
        named[name] = named.get(name, 0) + mean
    total = {"loss": sum(named.values())} if named else {}
    return total | named | means(sums, "metric") | total


def items(sums: MetricSums) -> int:
    """How many samples, or tokens, went into the sums."""
    return round(sums.get(("items", ""), (0, 0))[1])


def is_finite(gradient_norm: Number, sums: MetricSums) -> bool:
    losses, statistics = means(sums, "loss").values(), means(sums, "statistics").values()
    return all(map(math.isfinite, [gradient_norm, *losses])) and all(each.isfinite().all() for each in statistics)
