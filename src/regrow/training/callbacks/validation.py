"""A run's evaluations: while it trains, and of its checkpoints afterwards."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import Subset

from regrow.data.batches import Batches
from regrow.distributed.writer import Writer
from regrow.runs.checkpoint import checkpoints_of, read_checkpoint
from regrow.runs.state_file import Damaged
from regrow.training.evaluation import evaluate, validation_batches
from regrow.training.goal import Goal
from regrow.training.state import load_tensors, without_tensors
from regrow.training.trainer import Trainer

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

    def try_out(self) -> dict[str, Any]:
        """The scores of a few samples: a full micro-batch, and one as short as the last."""
        whole, task, config = self.batches, self.trainer.network.task, self.trainer.config
        count = min(sum(whole.micro_rows(0) + whole.micro_rows(whole.steps_per_epoch - 1)), whole.samples)
        few = validation_batches(replace(task, val=Subset(task.val, range(count))), config)
        return evaluate(self.trainer.pipeline, few, config)

    def check_metric(self) -> None:
        """Refuse an `eval.metric` that is never scored, before the run and not after it."""
        config = self.trainer.config
        if not config.eval.metric:
            return
        if config.eval.metric not in (val := self.try_out()):  # a few samples may count nothing for it
            val = evaluate(self.trainer.pipeline, self.batches, config)
        if notice := self.goal({"val": val}).notice(config.eval):
            log.warning("%s", notice)

    def goal(self, evaluation: Mapping[str, Any]) -> Goal:
        return Goal.of(self.trainer.config.eval, self.trainer.network.task._extras.score, evaluation["val"])

    def score_checkpoints(self, writer: Writer, run: Path, known: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The evaluation of each whole checkpoint. The newest is loaded last, so the model ends as training left it."""
        by_step, found = {evaluation["step"]: evaluation for evaluation in known}, []
        for step, folder in writer.does(lambda: checkpoints_of(run)).items():
            try:
                checkpoint = writer.does(partial(read_checkpoint, folder, optimizer=False), without_tensors)
            except Damaged as damage:
                log.warning("%s; it is not scored", damage)
                continue
            load_tensors(self.trainer.pipeline, writer, checkpoint)
            found.append(by_step.get(step) or self.score(step))
        return found


def in_words(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:{',' if isinstance(value, int) else '.4g'}}" for name, value in scores.items())
