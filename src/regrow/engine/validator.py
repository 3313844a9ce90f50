"""A run's evaluations: while it trains, and of its checkpoints afterwards."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from regrow.engine.batches import Batches
from regrow.engine.evaluation import evaluate
from regrow.engine.keeper import Keeper
from regrow.engine.snapshot import load_tensors, without_tensors
from regrow.engine.sweep import Goal
from regrow.engine.trainer import Trainer
from regrow.runs.checkpoint import checkpoints_of, read_checkpoint
from regrow.runs.state_file import Damaged

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Validator:
    trainer: Trainer
    batches: Batches

    def score(self, step: int) -> dict[str, Any]:
        """The evaluation of the weights as they are, which are those of `step`."""
        val = evaluate(self.trainer.pipeline, self.batches, self.trainer.config)
        log.info("Step %d, validation: %s", step, in_words(val))
        return {"step": step, "epoch": step / self.trainer.timeline.steps_per_epoch, "val": val}

    def goal(self, evaluation: Mapping[str, Any]) -> Goal:
        return Goal.of(self.trainer.config.eval, self.trainer.network.task._extras.score, evaluation["val"])

    def score_checkpoints(self, keeper: Keeper, run: Path, known: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The evaluation of each whole checkpoint. The newest is loaded last, so the model ends as training left it."""
        by_step, found = {evaluation["step"]: evaluation for evaluation in known}, []
        for step, folder in keeper.does(lambda: checkpoints_of(run)).items():
            try:
                checkpoint = keeper.does(partial(read_checkpoint, folder, optimizer=False), without_tensors)
            except Damaged as damage:
                log.warning("%s; it is not scored", damage)
                continue
            load_tensors(self.trainer.pipeline, keeper, checkpoint)
            found.append(by_step.get(step) or self.score(step))
        return found


def in_words(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:{',' if isinstance(value, int) else '.4g'}}" for name, value in scores.items())
