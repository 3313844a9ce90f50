"""What `regrow predict` prints without `--json`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Results = Iterable[Mapping[str, Any]]


def render(task: str, results: Results) -> Iterator[str]:
    """The text of each result, as soon as it is there."""
    return _VIEWS[task](results)


def speed(report: Mapping[str, Any]) -> str:
    rates = (f"{value:,.1f} {name.replace('_', ' ')}" for name, value in report.items() if name != "latency_ms")
    latency = ", ".join(f"{name} {value:,.2f}" for name, value in report["latency_ms"].items())
    return f"{', '.join(rates)}. Latency in ms: {latency}"


def _continuations(results: Results) -> Iterator[str]:
    for index, result in enumerate(results):
        yield ("\n" if index else "") + result["prompt"] + result["text"]


_VIEWS: dict[str, Callable[[Results], Iterator[str]]] = {
    "language": _continuations,
}
