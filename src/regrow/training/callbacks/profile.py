"""A run's profile: a PyTorch trace of a few steps from each process, and a table of where a step's time goes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from regrow.base.callback import Callback, Event
from regrow.base.wording import counted
from regrow.distributed.writer import Writer
from regrow.runs.folder import RunFolder
from regrow.training.stopwatch import PHASES, Phase, Stopwatch

_TRACED_STEPS = 5

log = logging.getLogger("regrow")


class Profile(Callback):
    """The first step warms up, the next few are traced, and the rest make the table.

    Tracing slows a step, so the table takes in traced ones only where the run has no others.
    """

    def __init__(self, stopwatch: Stopwatch, writer: Writer, folder: RunFolder, steps: range, stack: ExitStack) -> None:
        self._stopwatch, self._writer, self._folder, self._steps = stopwatch, writer, folder, steps
        self._traced, self._tracing = steps[1 : 1 + _TRACED_STEPS] or steps, stack.enter_context(ExitStack())
        self._trace: Any = None
        stopwatch.enabled = True

    def on_start(self, event: Event) -> None:
        self.on_step(event)

    def on_step(self, event: Event) -> None:
        if self._traced and event.step == self._traced.stop:
            self._tracing.close()
            self._save_traces(self._trace)
        if event.step in self._steps and event.step in (self._traced.start, self._traced.stop):
            self._stopwatch.reset()
            if event.step == self._traced.start:
                self._trace = self._tracing.enter_context(torch.profiler.profile(record_shapes=True, acc_events=True))

    def on_end(self, event: Event) -> None:
        self._tracing.close()
        if not (steps := self._stopwatch.steps):
            return
        mine = {phase: 1000 * seconds / steps for phase, seconds in self._stopwatch.seconds.items()}
        heading = f"Milliseconds a step, over {counted(steps, 'step')}:"
        table = "\n".join([heading, *_table(self._writer.gather(mine))])
        log.info("%s", table)
        log.info("The table and the traces are in %s.", self._save({"table.txt": f"{table}\n"}))

    def _save_traces(self, trace: torch.profiler.profile) -> None:
        with TemporaryDirectory() as scratch:
            path = Path(scratch, "trace.json")
            trace.export_chrome_trace(str(path))
            traces = self._writer.gather(path.read_text("utf-8", "replace"))
        self._save({f"rank-{rank}.json": text for rank, text in enumerate(traces)})

    def _save(self, files: Mapping[str, str]) -> Path:
        return self._writer.broadcast(lambda: self._folder.save_profile(self._steps.start, files))


def _table(by_rank: Sequence[Mapping[Phase, float]]) -> list[str]:
    def row(name: str, milliseconds: Sequence[float]) -> str:
        cells = (f"{part:13.2f}{part / total:6.0%}" for part, total in zip(milliseconds, totals, strict=True))
        return f"{name:13}{''.join(cells)}"

    totals = [sum(times.values()) for times in by_rank]
    header = " " * 13 + "".join(f"{f'rank {rank}':>19}" for rank in range(len(by_rank)))
    return [header, *(row(phase, [times[phase] for times in by_rank]) for phase in PHASES), row("step", totals)]
