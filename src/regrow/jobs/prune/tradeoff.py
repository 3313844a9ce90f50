"""What each model costs in size and latency, and a plot of the scores against both."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from html import escape
from statistics import median
from typing import Any

from regrow.base.deferred import is_absent, present, settle, tensors_of
from regrow.base.numbers import CPU
from regrow.base.seeding import keeping_generators
from regrow.data.batches import Batches
from regrow.distributed.launch.cores import default_threads
from regrow.distributed.launch.world import run_alone
from regrow.model.blocks import blocks_of, evaluating, widen
from regrow.model.objective import Objective
from regrow.optim.precision import Precision
from regrow.sparse.sparsify import sparse_layers
from regrow.tasks.building import deferred_task_of, with_fixed_seed
from regrow.tasks.recipes import Recipe

_SAMPLES, _ROUNDS, _MOST_SECONDS = 16, 5, 20
_PANEL, _HEIGHT, _MARGIN = 400, 300, 56


def costs(recipes: Sequence[Recipe], *, holding: bool = True) -> list[dict[str, Any]]:
    """Of the model that each recipe starts from. The latency is that of one sample on the CPU, timed in turns.

    Without `holding`, a dense model's blocks are loaded for each call, with the clock stopped.
    """
    first = recipes[0].config

    def measure(_: object) -> list[dict[str, Any]]:
        sizes, calls = zip(*(_loaded(recipe, holding=holding) for recipe in recipes), strict=True)
        seconds: list[list[float]] = [[] for _ in calls]
        started = time.monotonic()
        for turn in range(_ROUNDS + 1):
            for call, times in zip(calls, seconds, strict=True):
                times.append(call())
            if turn and time.monotonic() - started > _MOST_SECONDS:
                break
        return [size | {"latency_ms": 1000 * median(times[1:])} for size, times in zip(sizes, seconds, strict=True)]

    with keeping_generators():
        return run_alone(measure, first.layout, first.compute.threads or default_threads())


def _loaded(recipe: Recipe, *, holding: bool) -> tuple[dict[str, int], Callable[[], float]]:
    """A model's size, and a function that gives the seconds that it takes for a sample."""
    config = with_fixed_seed(recipe.config)
    task, precision = deferred_task_of(config, None, recipe.objects), Precision.of(config.precision, CPU)
    precision.cast_model(task.model)
    if holding or sparse_layers(task.model):
        settle(tensors_of(task.model))
    blocks, rows = blocks_of(task), task.train if task.val is None else task.val
    data = Batches(rows, task.collate, size=1, micro=1, shuffle=False, purpose="val")
    samples = [data.fetch(step, 0) for step in range(0, data.samples, -(-data.samples // _SAMPLES))]
    weights = [[*filter(is_absent, tensors_of(block.module))] for block in blocks]

    def call() -> float:
        seconds = 0.0
        with evaluating(task.model, blocks), present(weights[-1]):  # a head may share the embedding
            for sample in samples:
                value = sample.inputs
                for block in blocks:
                    with present(weights[block.index]):
                        started = time.perf_counter()
                        value = block.call(value, precision, ("latency",))
                        if block is blocks[-1] and not task.check_blocks:  # it has left the output layer to the loss
                            Objective(task).terms(widen(value), sample.target)
                        seconds += time.perf_counter() - started
        return seconds / len(samples)

    sparse = {layer.values: layer.nonzeros for layer in sparse_layers(task.model).values()}
    tensors = set(task.model.state_dict(keep_vars=True).values())
    nonzeros = sum(sparse.get(parameter, parameter.numel()) for parameter in task.model.parameters())
    return {"nonzeros": nonzeros, "bytes": sum(tensor.nbytes for tensor in tensors)}, call


def plot(results: Sequence[Mapping[str, Any]], metric: str) -> str:
    """An SVG picture, in which each point bears its density."""
    shown = [each for each in results if (score := each["val"].get(metric)) is not None and math.isfinite(score)]
    panels = {
        "megabytes": [each["bytes"] / 1e6 for each in shown],
        "milliseconds a sample": [each["latency_ms"] for each in shown],
    }
    parts = [
        f'<g transform="translate({index * _PANEL})">{_panel(shown, metric, title, values)}</g>'
        for index, (title, values) in enumerate(panels.items() if shown else ())
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _PANEL} {_HEIGHT}" font-family="sans-serif" '
        f'font-size="11" text-anchor="middle"><rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>\n'
    )


def _panel(results: Sequence[Mapping[str, Any]], metric: str, title: str, costs: Sequence[float]) -> str:
    scores = [each["val"][metric] for each in results]
    spread = (max(scores) - min(scores)) or 1.0
    low, high, most = min(scores) - spread / 8, max(scores) + spread / 8, 1.1 * max(costs)
    left, right, top, bottom = _MARGIN, _PANEL - 16, 24, _HEIGHT - 44
    points = [
        (left + (right - left) * cost / most, bottom - (bottom - top) * (score - low) / (high - low))
        for cost, score in zip(costs, scores, strict=True)
    ]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    parts = [
        f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="#888"/>',
        f'<polyline points="{line}" fill="none" stroke="#2a6fb0"/>',
        f'<text x="{left}" y="{top - 10}">{escape(metric)}</text>',
        f'<text x="{(left + right) / 2}" y="{bottom + 34}">{title}</text>',
    ]
    for share in (0, 0.5, 1):
        parts.append(f'<text x="{left + (right - left) * share}" y="{bottom + 16}">{most * share:.3g}</text>')
        y = bottom - (bottom - top) * share + 4
        parts.append(f'<text x="{left - 6}" y="{y}" text-anchor="end">{low + (high - low) * share:.4g}</text>')
    for (x, y), each in zip(points, results, strict=True):
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="#2a6fb0"/>')
        parts.append(f'<text x="{x:.1f}" y="{y - 8:.1f}">{each["density"]:g}</text>')
    return "".join(parts)
