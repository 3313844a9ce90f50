"""Sums with their counts, such as a loss or an accuracy, added over micro-batches in the one fixed order."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal

from regrow.base.ordered_sum import OrderedSum, Subtree, finish

Kind = Literal["loss", "metric", "items", "statistics"]
MetricSums = dict[tuple[Kind, str], tuple[Any, Any]]
"""`{(kind, name): (sum, count)}`. Each is a `Number`, but a sum of a batch norm's statistics is a float64 tensor."""


def add(left: MetricSums, right: MetricSums) -> MetricSums:
    """Add `right` into `left`."""
    for key, (value, count) in right.items():
        left[key] = (left[key][0] + value, left[key][1] + count) if key in left else (value, count)
    return left


def subtrees_of(tallies: Mapping[int, MetricSums], share: range) -> list[Subtree[MetricSums]]:
    """All that can be added up from the tallies of a contiguous share of the micro-batches."""
    summed = OrderedSum(add, share.start)
    for micro in share:
        summed.push(micro, tallies.get(micro))
    return summed.subtrees


def total_across(by_rank: Sequence[Sequence[Subtree[MetricSums]]], pipeline_size: int) -> MetricSums:
    """The sum over all micro-batches, from the subtrees of every process. No two stages tally the same thing."""
    total: MetricSums = {}
    for process in range(pipeline_size):
        stage = finish(chain.from_iterable(by_rank[process::pipeline_size]), add)
        total |= stage or {}
    return total


def means(tally: MetricSums, kind: Kind) -> dict[str, Any]:
    return {name: value / count for (of, name), (value, count) in tally.items() if of == kind and count}


def scores(tally: MetricSums) -> dict[str, float]:
    """The mean loss, its terms if it has several, and the task's metrics. What counted nothing is left out."""
    terms = means(tally, "loss")
    named = {name if name.endswith("loss") else f"{name}_loss": terms[name] for name in sorted(terms)}
    total = {"loss": sum(named.values())} if terms else {}
    return total | named | means(tally, "metric") | total


def items(tally: MetricSums) -> int:
    """How many samples, or tokens, went into the tally."""
    return round(tally.get(("items", ""), (0, 0))[1])
