"""What listens to the loop: it writes the metrics, evaluates, saves, and says when to stop."""

import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from regrow.config.lengths import to_seconds
from regrow.engine.batches import Batches
from regrow.engine.evaluation import evaluate
from regrow.engine.journal import Journal
from regrow.engine.keeper import Keeper
from regrow.engine.loop import StepRecord
from regrow.engine.machine import describe_machine
from regrow.engine.snapshot import check_weights, collect_tensors
from regrow.engine.trainer import Trainer
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.folder import RunFolder

log = logging.getLogger("regrow")


@dataclass
class Recorder:
    """Every process has one and calls it alike, but only the keeper's writes."""

    trainer: Trainer
    keeper: Keeper
    folder: RunFolder
    journal: Journal
    validation: Batches | None
    identity: Mapping[str, Any]
    """The fingerprint of the data, and the checkpoint that the run started from."""
    _saved_at: float = field(default_factory=time.monotonic)

    def record(self, record: StepRecord) -> None:
        """Write all that belongs to this step. It comes before the step's checkpoint, which a resume goes on from."""
        config, step = self.trainer.config, record.step
        self.journal.add(record, sum(self.trainer.batches.micro_rows(step - 1)), config.log.window)
        if record.skipped:
            log.debug("Step %d overflowed at loss scale %g, and its update is skipped.", step, record.loss_scale)
        if self._is_due(config.log.every, step):
            self._write(step, self._training_line(record))
        if record.sample:
            log.info("Step %d, target:     %r", step, record.sample["target"])
            log.info("Step %d, prediction: %r", step, record.sample["prediction"])
        if regrown := record.regrown:
            log.debug("Step %d: %.1f%% of the connections moved.", step, 100 * regrown.moved)
            self._write(step, {"regrowth": asdict(regrown)})
            self.save_pattern(step)
        if self.validation and self._is_due(config.eval.every, step):
            val = self.journal.val = evaluate(self.trainer.pipeline, self.validation, config)
            log.info("Step %d, validation: %s", step, in_words(val))
            self._write(step, {"val": val})

    def wants_checkpoint(self, step: int) -> bool:
        """By this process's clock, where the interval is a time."""
        section = self.trainer.config.checkpoint
        if seconds := section.every and to_seconds(section.every):
            return section.enabled and (self._is_due(None, step) or time.monotonic() - self._saved_at >= seconds)
        return section.enabled and self._is_due(section.every, step)

    def save(self, step: int) -> None:
        trainer, network = self.trainer, self.trainer.network
        check_weights(trainer, step)
        model, optimizer = collect_tensors(trainer, self.keeper)
        state = {
            **self.identity,
            "machine": describe_machine(),
            "loss_scale": trainer.loss_scale.state_dict(),
            "journal": asdict(self.journal),
        }
        files = dict(network.task._extras.files)
        checkpoint = Checkpoint(step, trainer.config.plain(), model, optimizer, network.sparse, state, files)
        # While updates are being skipped the weights may be past saving, and must not push the good ones out.
        keep = None if trainer.loss_scale.skips_in_a_row else trainer.config.checkpoint.keep
        log.debug("Saved %s.", self.keeper.does(lambda: self.folder.save(checkpoint, keep)))
        self._saved_at = time.monotonic()

    def save_pattern(self, step: int) -> None:
        trainer = self.trainer
        if not (trainer.config.log.patterns and trainer.network.sparse):
            return
        mine = {name: layer.positions for name, layer in trainer.layers.items() if trainer.topology.replicas.rank == 0}
        positions = {name: tensor for part in self.keeper.collect(mine) for name, tensor in part.items()}
        self.keeper.does(lambda: self.folder.save_pattern(step, positions, trainer.network.sparse))

    def result(self, step: int) -> dict[str, Any]:
        """What `result.json` holds."""
        trainer, journal = self.trainer, self.journal
        result = {
            "step": step,
            "weights_sha256": check_weights(trainer, step),
            "train": journal.train(trainer.network.task._extras),
            "val": journal.val,
            "seconds": journal.seconds,
            "nonzeros": _count_nonzeros(trainer),
            "flops": round(trainer.network.flops_per_sample * journal.samples),
            **self.identity,
        }
        return {key: value for key, value in result.items() if value is not None}

    def _is_due(self, interval: int | str | None, step: int) -> bool:
        """At each multiple of the interval, and at the end of the run."""
        timeline = self.trainer.timeline
        return step == timeline.total_steps or (interval is not None and step % timeline.steps(interval) == 0)

    def _training_line(self, record: StepRecord) -> dict[str, Any]:
        extras = self.trainer.network.task._extras
        line = {
            "epoch": record.step / self.trainer.timeline.steps_per_epoch,
            "train": self.journal.train(extras),
            "lr": record.lr,
            "grad_norm": record.gradient_norm,
            f"{extras.unit}_per_second": self.journal.throughput(),
        }
        if self.trainer.loss_scale.tolerates_overflow:
            line |= {"loss_scale": record.loss_scale, "skipped": self.journal.skipped}
        return line

    def _write(self, step: int, line: Mapping[str, Any]) -> None:
        if self.keeper.here and self.trainer.config.log.metrics:
            self.folder.log({"step": step, "seconds": self.journal.seconds, **line})


def in_words(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:{',' if isinstance(value, int) else '.4g'}}" for name, value in scores.items())


def _count_nonzeros(trainer: Trainer) -> int:
    """The weights that the model stores, dense ones included, and a tied one once."""
    sparse = {layer.values: layer.nonzeros for layer in trainer.layers.values()}
    mine = {
        name: sparse.get(parameter, parameter.numel())
        for name, parameter in trainer.network.task.model.named_parameters()
        if parameter not in trainer.pipeline.released
    }
    return sum({name: n for part in trainer.topology.pipeline.gather(mine) for name, n in part.items()}.values())
