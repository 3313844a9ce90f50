"""A run's events in the format of MLPerf's logs."""

import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from regrow.base.callback import Callback, Event
from regrow.base.errors import InputError
from regrow.runs.folder import MLPERF_LOG
from regrow.training.state import TrainState


class MLPerfLog(Callback):
    """A resumed run adds to its log. An epoch or an evaluation starts when the hook before it was called."""

    def __init__(self, state: TrainState, run: Path, stack: ExitStack) -> None:
        logger = logging.Logger("mlperf")  # outside the tree of loggers, so that no one else prints its lines
        logger.addHandler(stack.enter_context(closing(logging.FileHandler(run / MLPERF_LOG))))
        self._log = library().MLLogger(logger, root_dir=str(Path(__file__).parents[3]))
        self._state, self._epoch, self._in_epoch, self._since = state, state.plan.timeline.steps_per_epoch, False, 0

    def on_start(self, event: Event) -> None:
        plan, config = self._state.plan, self._state.plan.config
        settings: dict[str, Any] = {"seed": config.seed, "global_batch_size": config.batch.size}
        settings["train_samples"] = plan.batches.samples
        settings |= {"opt_name": config.optimizer.name, "opt_base_learning_rate": config.optimizer.lr}
        for key, value in (settings | ({"eval_samples": plan.val_batches.samples} if plan.val_batches else {})).items():
            self._log.event(key, value)
        self._log.start("run_start")
        self._note_time()

    def on_step(self, event: Event) -> None:
        epoch = {"epoch_num": (event.step - 1) // self._epoch + 1}
        if not self._in_epoch:
            self._log.start("epoch_start", metadata=epoch, time_ms=self._since)
        self._in_epoch = bool(event.step % self._epoch)
        if not self._in_epoch:
            self._log.end("epoch_stop", metadata=epoch)
        self._note_time()

    def on_eval(self, event: Event) -> None:
        epoch, metric = {"epoch_num": event.step / self._epoch}, self._state.plan.goal(event.metrics).metric
        self._log.start("eval_start", metadata=epoch, time_ms=self._since)
        self._log.event("eval_accuracy", event.metrics.get(metric), metadata=epoch)
        self._log.end("eval_stop", metadata=epoch)
        self._note_time()

    def on_end(self, event: Event) -> None:
        if event.result["finished"]:
            missed = event.result.get("sweep", {}).get("first_at_target", True) is None
            self._log.end("run_stop", metadata={"status": "aborted" if missed else "success"})

    def _note_time(self) -> None:
        self._since = int(1000 * time.time())


def library() -> Any:
    try:
        from mlperf_logging.mllog import mllog
    except ImportError:
        raise InputError("log.mlperf needs the package mlperf-logging; run `pip install 'regrow[mlperf]'`") from None
    return mllog
