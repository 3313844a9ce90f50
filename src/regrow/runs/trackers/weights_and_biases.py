"""A run in Weights & Biases. Its project, its account and whether it is offline are left to W&B's own settings."""

import json
import logging
import os
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from regrow.runs import durable
from regrow.runs.metrics import read_records
from regrow.runs.trackers.entry import Entry, numbers_in
from regrow.runs.trackers.wandb_file import last_step_in

_SECONDS_TO_FINISH = 300  # or W&B would hold a finished run for as long as the network is down

log = logging.getLogger("regrow")


class WeightsAndBiases:
    """W&B cannot take a step back. So a resumed run sends nothing until it has passed the last step that W&B has."""

    def __init__(self, run: Path, step: int, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # an offline run is to contact nobody
        import wandb

        self._histogram = wandb.Histogram
        note = run / "wandb" / "regrow.json"
        before = json.loads(note.read_bytes()) if note.exists() else {}
        offline = wandb.setup().settings.mode in ("offline", "dryrun")
        settings = wandb.Settings(silent=True, console="off", finish_timeout=_SECONDS_TO_FINISH)
        if offline:
            settings.x_disable_stats = settings.x_disable_machine_info = True  # they may ask a cloud's metadata service
            settings.x_transaction_log_flush_interval = 1  # the seconds of histograms that a kill may lose
            # Now, since the new start may take the name of a file that has been cleared away.
            self._sent = _last_offline_step(run, before, step)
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
        file = os.path.relpath(self._run.settings.sync_file, run)
        durable.write_text(note, json.dumps({"id": self._run.id, "step": self._sent, "file": file}))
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

    def conclude(self, result: Mapping[str, Any]) -> None:
        self._run.summary.update(numbers_in(result) | {"weights_sha256": result["weights_sha256"]})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def _catch_up(self, run: Path) -> None:
        """W&B writes with a delay, so a kill may have cost it steps that the run has saved, and will not do again."""
        for step, lines in groupby(read_records(run), key=lambda line: line["step"]):
            self.write(Entry.of(step, {key: value for line in lines for key, value in line.items()}, {}, None))


def _last_offline_step(run: Path, before: Mapping[str, Any], step: int) -> int:
    """`before` names the last start's file, and the step that W&B had by then. One that is gone has been synced."""
    file = run / before.get("file", "")
    return max(before.get("step", 0), last_step_in(file) if file.is_file() else step)
