"""A run in Weights & Biases. Its project, its account and whether it is offline are left to W&B's own settings."""

import json
import logging
import os
import time
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from regrow.runs import durable
from regrow.runs.metrics import read_records
from regrow.runs.trackers.entry import Entry, numbers_in

_SECONDS_TO_FINISH = 300  # or W&B would hold a finished run for as long as the network is down
_SECONDS_TO_SETTLE = 10  # by then an offline step is in W&B's file, which is flushed every second

log = logging.getLogger("regrow")


class WeightsAndBiases:
    """W&B cannot take a step back. So a resumed run sends nothing until it has passed the last step that W&B has.

    Online, W&B tells which step that is. Offline it does not, so a note keeps the last step that it is sure to have.
    After a kill the few steps since then are sent again, with the same values.
    """

    def __init__(self, run: Path, step: int, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # an offline run is to contact nobody
        import wandb

        self._histogram = wandb.Histogram
        self._note = run / "wandb" / "regrow.json"
        before = json.loads(self._note.read_bytes()) if self._note.exists() else {}
        self._sent: int = before.get("step", step)
        offline = wandb.setup().settings.mode in ("offline", "dryrun")
        settings = wandb.Settings(silent=True, console="off", finish_timeout=_SECONDS_TO_FINISH)
        if offline:
            settings.x_disable_stats = settings.x_disable_machine_info = True  # they may ask a cloud's metadata service
            settings.x_transaction_log_flush_interval = 1  # the seconds of histograms that a kill may lose
        self._settling, self._noted_at = self._sent, time.monotonic()
        self._run = wandb.init(
            id=before.get("id"),
            name=os.environ.get("WANDB_NAME", run.resolve().name),
            dir=run,
            config=dict(config),
            resume=None if offline else "allow",
            reinit="create_new",  # a run of the caller's own stays open
            settings=settings,
        )
        if not offline:
            self._sent = self._run.step - 1
            log.info("Weights & Biases: %s", self._run.url)
        self._write_note(self._sent)
        if before:
            self._catch_up(run)

    def write(self, entry: Entry) -> None:
        if entry.step <= self._sent:
            return
        row: dict[str, Any] = {f"sample/{name}": text for name, text in (entry.sample or {}).items()}
        for name, (counts, edges, _) in entry.histograms.items():
            row[name] = self._histogram(np_histogram=(counts, edges))  # type: ignore[arg-type]
        self._run.log({**entry.scalars, **row}, step=entry.step, commit=True)
        self._sent = entry.step
        if time.monotonic() - self._noted_at >= _SECONDS_TO_SETTLE:
            self._write_note(self._settling)

    def conclude(self, result: Mapping[str, Any]) -> None:
        self._run.summary.update(numbers_in(result) | {"weights_sha256": result["weights_sha256"]})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        self._write_note(self._sent)

    def _write_note(self, settled: int) -> None:
        durable.write_text(self._note, json.dumps({"id": self._run.id, "step": settled}))
        self._settling, self._noted_at = self._sent, time.monotonic()

    def _catch_up(self, run: Path) -> None:
        """W&B writes with a delay, so a kill may have cost it steps that the run has saved, and will not do again."""
        for step, lines in groupby(read_records(run), key=lambda line: line["step"]):
            self.write(Entry.of(step, {key: value for line in lines for key, value in line.items()}, {}, None))
