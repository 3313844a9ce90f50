"""A run in Weights & Biases. Its project, its account and whether it is offline are left to W&B's own settings."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regrow.runs import durable
from regrow.runs.trackers.entry import Entry, numbers_in

_SECONDS_TO_FINISH = 300  # or W&B would hold a finished run for as long as the network is down

log = logging.getLogger("regrow")


class WeightsAndBiases:
    """W&B cannot take a step back. So a resumed run sends nothing until it has passed the last step that W&B has."""

    def __init__(self, run: Path, _step: int, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # an offline run is to contact nobody
        import wandb

        self._histogram = wandb.Histogram
        self._place = run / "wandb" / "regrow.json"
        place = json.loads(self._place.read_bytes()) if self._place.exists() else {}
        self._offline = wandb.setup().settings.mode in ("offline", "dryrun")
        settings = wandb.Settings(silent=True, console="off", finish_timeout=_SECONDS_TO_FINISH)
        if self._offline:
            settings.x_disable_stats = settings.x_disable_machine_info = True  # they may ask a cloud's metadata service
            settings.x_transaction_log_flush_interval = 1  # the seconds of steps that a killed run may lose
        self._run = wandb.init(
            id=place.get("id"),
            name=os.environ.get("WANDB_NAME", run.resolve().name),
            dir=run,
            config=dict(config),
            resume=None if self._offline else "allow",
            reinit="create_new",  # a run of the caller's own stays open
            settings=settings,
        )
        self._sent = place.get("step", 0) if self._offline else self._run.step - 1
        self._keep_place()
        if not self._offline:
            log.info("Weights & Biases: %s", self._run.url)

    def write(self, entry: Entry) -> None:
        if entry.step <= self._sent:
            return
        row: dict[str, Any] = {f"sample/{name}": text for name, text in (entry.sample or {}).items()}
        for name, (counts, edges, _) in entry.histograms.items():
            row[name] = self._histogram(np_histogram=(counts, edges))  # type: ignore[arg-type]
        self._run.log({**entry.scalars, **row}, step=entry.step, commit=True)
        self._sent = entry.step
        if self._offline:  # otherwise the server knows
            self._keep_place()

    def conclude(self, result: Mapping[str, Any]) -> None:
        self._run.summary.update(numbers_in(result) | {"weights_sha256": result["weights_sha256"]})

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def _keep_place(self) -> None:
        durable.write_text(self._place, json.dumps({"id": self._run.id, "step": self._sent}))
