"""TensorBoard's event files, one for each start of a run."""

import time
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from textwrap import indent
from typing import Any

from regrow.runs.trackers.entry import Entry, Histogram, numbers_in


class Board:
    """Each entry is written at once. `SummaryWriter` would queue it for a thread, where a killed run loses it."""

    def __init__(self, run: Path, step: int, _config: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        self._event, self._summary = Event, summary
        folder = run / "tensorboard"
        folder.mkdir(exist_ok=True)
        paths = (folder / f"events.out.tfevents.{number:06}" for number in count(1))
        self._writer = RecordWriter(next(path for path in paths if not path.exists()).open("xb"))
        self._add(file_version="brain.Event:2")
        # This has TensorBoard forget what a killed run wrote after its last checkpoint.
        self._add(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, entry: Entry) -> None:
        parts = [self._summary.scalar(name, value) for name, value in entry.scalars.items()]
        parts += [self._histogram(name, histogram) for name, histogram in entry.histograms.items()]
        if entry.sample:
            lines = f"target:     {entry.sample['target']!r}\nprediction: {entry.sample['prediction']!r}"
            parts.append(self._summary.text("sample", indent(lines, "    ")))  # or it would be read as Markdown
        self._add_summaries(entry.step, parts)

    def conclude(self, result: Mapping[str, Any]) -> None:
        for evaluation in result.get("checkpoints", ()):
            scores = numbers_in(evaluation["val"], "checkpoints/")
            self._add_summaries(evaluation["step"], [self._summary.scalar(*score) for score in scores.items()])

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _histogram(self, name: str, histogram: Histogram) -> Any:
        counts, edges, statistics = histogram
        size, mean, std = sum(counts), statistics["mean"], statistics["std"]
        squares = size * (mean * mean + std * std)
        return self._summary.histogram_raw(name, edges[0], edges[-1], size, size * mean, squares, edges[1:], counts)

    def _add_summaries(self, step: int, parts: Iterable[Any]) -> None:
        self._add(step=step, summary={"value": [value for part in parts for value in part.value]})

    def _add(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
