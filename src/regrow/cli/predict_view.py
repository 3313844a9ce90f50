"""What `regrow predict` prints."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from regrow.cli.output import as_json

Result = Mapping[str, Any]


def render(kind: str, results: Iterable[Result]) -> Iterator[str]:
    """The text of each result, as soon as it is there. `kind` is the task, or `vectors`."""
    return _continuations(results) if kind == "language" else map(_VIEWS[kind], results)


def plain(result: Result) -> Result:
    """The result with lists in place of a tensor."""
    return {**result, "vectors": result["vectors"].tolist()} if "vectors" in result else result


def json_line(result: Result) -> str:
    return as_json(plain(result), indent=None)


def speed(report: Mapping[str, Any]) -> str:
    rates = (f"{value:,.1f} {name.replace('_', ' ')}" for name, value in report.items() if name != "latency_ms")
    latency = ", ".join(f"{name} {value:,.2f}" for name, value in report["latency_ms"].items())
    return f"{', '.join(rates)}. Latency in ms: {latency}"


def _continuations(results: Iterable[Result]) -> Iterator[str]:
    for index, result in enumerate(results):
        yield ("\n" if index else "") + result["prompt"] + result["text"]


def _classes(result: Result) -> str:
    return f"{result['input']}: " + ", ".join(f"{each['label']} {each['probability']:.1%}" for each in result["top"])


def _answer(result: Result) -> str:
    """On one line, whatever the context's own lines, so that line n answers question n."""
    return " ".join(result["answer"].split()) or "(no answer)"


def _vectors(result: Result) -> str:
    rows, width = result["vectors"].shape
    window = f", window {result['window']}" if "window" in result else ""
    first = ", ".join(f"{value:.4f}" for value in result["vectors"][0, :4].tolist())
    return f"{result['id']}{window}: {rows} tokens x {width}, the first [{first}, ...]"


_VIEWS: dict[str, Callable[[Result], str]] = {
    "image": _classes,
    "squad": _answer,
    "bert-pretrain": _vectors,
    "vectors": _vectors,
}
