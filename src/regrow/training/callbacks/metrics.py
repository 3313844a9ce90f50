"""What listens to the loop: it writes the metrics, evaluates, saves, and says when to stop."""

import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from regrow.base.numbers import CPU
from regrow.config.lengths import to_seconds
from regrow.config.recording import EvalSection, LogSection
from regrow.distributed.writer import Writer
from regrow.model.compiling import seconds_compiling
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.folder import RunFolder, regular_steps
from regrow.runs.mlperf import Events
from regrow.runs.trackers import Trackers
from regrow.runs.trackers.entry import Entry
from regrow.training.callbacks.validation import Validator
from regrow.training.history import History
from regrow.training.loop import StepRecord, read_back
from regrow.training.machine import describe_machine, peak_memory
from regrow.training.provenance import Provenance
from regrow.training.state import check_weights, collect_tensors
from regrow.training.trainer import Trainer

log = logging.getLogger("regrow")


@dataclass
class Recorder:
    """Every process has one and calls it alike, but only the writer's writes."""

    trainer: Trainer
    writer: Writer
    folder: RunFolder
    journal: History
    validator: Validator | None
    provenance: Provenance
    saved_as_best: list[int] = field(default_factory=list)
    """The steps that were saved for no other reason than their score."""
    events: Events = field(default_factory=Events)
    trackers: Trackers = field(default_factory=Trackers)
    _written: dict[str, Any] = field(default_factory=dict)
    _unread: list[StepRecord] = field(default_factory=list)
    _saved_at: float = 0.0
    _read_at: float = 0.0

    def begin(self, step: int) -> None:
        """Start the clock."""
        config, batches = self.trainer.config, self.trainer.batches
        settings: dict[str, Any] = {"seed": config.seed, "global_batch_size": config.batch.size}
        settings["train_samples"] = batches.samples
        settings |= {"opt_name": config.optimizer.name, "opt_base_learning_rate": config.optimizer.lr}
        self.events.note(settings | ({"eval_samples": self.validator.batches.samples} if self.validator else {}))
        self.events.start("run")
        self.events.start("epoch", epoch_num=step // batches.steps_per_epoch + 1)
        self._saved_at, self._read_at = time.monotonic(), self._clock()

    def is_last(self, step: int) -> bool:
        """Whether the run is complete after this step: at its end, or at a target that it was told to stop at."""
        latest = self.journal.evaluations[-1:] if self.trainer.config.eval.stop else []
        reached = self.validator and any(self.validator.goal(each).is_reached(each) for each in latest)
        return step == self.trainer.timeline.total_steps or bool(reached)

    def record(self, record: StepRecord) -> None:
        """Write all that belongs to this step. It comes before the step's checkpoint, which a resume goes on from."""
        config, step = self.trainer.config, record.step
        self._unread.append(record)
        logs, scores = self._is_due(step, config.log), self.validator and self._is_due(step, config.eval)
        if logs or scores or record.regrown or self.trainer.topology.device == CPU:
            self._catch_up()
        if record.skipped:
            log.debug("Step %d overflowed at loss scale %g, and its update is skipped.", step, record.loss_scale)
        if logs and config.log.metrics:
            self._write(step, self._training_line(record))
        if record.sample:
            log.info("Step %d, target:     %r", step, record.sample["target"])
            log.info("Step %d, prediction: %r", step, record.sample["prediction"])
        if regrown := record.regrown:
            log.debug("Step %d: %.1f%% of the connections moved.", step, 100 * regrown.moved)
            self._write(step, {"regrowth": asdict(regrown)})
            self.save_pattern(step)
        epoch, into_next = divmod(step, self.trainer.timeline.steps_per_epoch)
        if not into_next:
            self.events.stop("epoch", epoch_num=epoch)
        if self.validator and scores:
            self._validate(self.validator, step)
        if config.log.trackers:
            self._track(record)
        if not into_next and not self.is_last(step):
            self.events.start("epoch", epoch_num=epoch + 1)
        self._read_clock()

    def wants_checkpoint(self, step: int) -> bool:
        """By this process's clock, where the interval is a time."""
        section, timeline = self.trainer.config.checkpoint, self.trainer.timeline
        seconds = self._seconds_between_checkpoints
        every = None if seconds else section.every
        due = (every, section.start) != (None, None) and timeline.is_due(step, every, section.start)
        if seconds and time.monotonic() - self._saved_at >= seconds:
            due |= step >= timeline.steps(section.start or 0)
        return section.enabled and (due or self.is_last(step))

    def save_if_best(self, step: int) -> None:
        """For a step that is not saved anyway."""
        latest = self.journal.evaluations[-1:]
        if latest and latest[0]["step"] == step == self._best_step() and self.trainer.config.checkpoint.enabled:
            self.saved_as_best.append(step)
            self.save(step)

    def save(self, step: int) -> None:
        trainer, network = self.trainer, self.trainer.network
        self._catch_up()
        check_weights(trainer, step)
        model, optimizer = collect_tensors(trainer, self.writer)
        state = {
            **self.provenance.record(),
            "best": self._best_step(),
            "saved_as_best": self.saved_as_best,
            "epoch": step / trainer.timeline.steps_per_epoch,
            "machine": describe_machine(trainer.config.compute),
            "loss_scale": trainer.loss_scale.state_dict(),
            "journal": asdict(self.journal),
        }
        files = dict(network.task._extras.files)
        checkpoint = Checkpoint(step, trainer.config.plain(), model, optimizer, network.sparse, state, files)
        # While updates are being skipped the weights may be past saving, and must not push the good ones out.
        keep = trainer.config.checkpoint.keep
        keep = None if keep == "best" or trainer.loss_scale.skips_in_a_row or self._scores_checkpoints else keep
        log.debug("Saved %s.", self.writer.does(lambda: self.folder.save(checkpoint, keep)))
        self._saved_at = time.monotonic()

    def save_pattern(self, step: int) -> None:
        trainer = self.trainer
        if not (trainer.config.log.patterns and trainer.network.sparse):
            return
        mine = {
            name: layer.positions.cpu() for name, layer in trainer.layers.items() if not trainer.topology.replicas.rank
        }
        positions = {name: tensor for part in self.writer.collect(mine) for name, tensor in part.items()}
        self.writer.does(lambda: self.folder.save_pattern(step, positions, trainer.network.sparse))

    def result(self, step: int) -> dict[str, Any]:
        """What the run has come to so far."""
        trainer, journal = self.trainer, self.journal
        return {
            "step": step,
            "weights_sha256": check_weights(trainer, step),
            "train": journal.train(trainer.network.task._extras),
            **({"val": journal.evaluations[-1]["val"]} if journal.evaluations else {}),
            "seconds": journal.seconds,
            "time_to_train": journal.elapsed,
            "nonzeros": _count_nonzeros(trainer),
            "flops": round(trainer.network.flops_per_sample * journal.samples),
            **self.provenance.record(),
        }

    def finish(self, step: int) -> dict[str, Any]:
        """Score the checkpoints if that was asked for, write `result.json`, and only then remove any of them."""
        result, evaluations, saved = self.result(step), self.journal.evaluations, []
        if self.validator and self._scores_checkpoints:
            saved = self.validator.score_checkpoints(self.writer, self.folder.path, evaluations)
            self._read_clock()
            result |= {"time_to_train": self.journal.elapsed, "checkpoints": saved}
            evaluations = evaluations + saved
        goal = self.validator.goal(evaluations[-1]) if self.validator and evaluations else None
        if goal and (len(evaluations) > 1 or goal.target is not None):
            result["sweep"] = goal.summary(evaluations)
        missed = goal and goal.target is not None and not any(map(goal.is_reached, evaluations))
        self.events.stop("run", status="aborted" if missed else "success")
        self.writer.does(lambda: self.folder.write_result(result))
        self.trackers.conclude(result)

        if goal and saved and (keep := self.trainer.config.checkpoint.keep):
            steps, kept = [each["step"] for each in saved], [goal.best_of(saved)["step"]]
            kept += [] if keep == "best" else regular_steps(steps, {"saved_as_best": self.saved_as_best}, keep)
            self.writer.does(lambda: self.folder.remove_checkpoints(step for step in steps if step not in kept))
        return result

    @cached_property
    def _seconds_between_checkpoints(self) -> float | None:
        every = self.trainer.config.checkpoint.every
        return to_seconds(every) if every else None

    @property
    def _scores_checkpoints(self) -> bool:
        return self.trainer.config.eval.checkpoints or self.trainer.config.checkpoint.keep == "best"

    def _best_step(self) -> int | None:
        evaluations = self.journal.evaluations
        return (
            self.validator.goal(evaluations[-1]).best_of(evaluations)["step"]
            if self.validator and evaluations
            else None
        )

    def _is_due(self, step: int, section: LogSection | EvalSection) -> bool:
        timeline = self.trainer.timeline
        return step == timeline.total_steps or timeline.is_due(step, section.every, section.start)

    def _validate(self, validator: Validator, step: int) -> None:
        epoch = step / self.trainer.timeline.steps_per_epoch
        self.events.start("eval", epoch_num=epoch)
        evaluation = validator.score(step)
        self.events.note({"eval_accuracy": evaluation["val"].get(validator.goal(evaluation).metric)}, epoch_num=epoch)
        self.events.stop("eval", epoch_num=epoch)
        self.journal.evaluations.append(evaluation)
        self._write(step, evaluation)

    def _catch_up(self) -> None:
        """Enter the last steps in the journal. On a GPU this is where the host waits."""
        trainer, records, self._unread = self.trainer, self._unread, []
        for record in read_back(records) if records and trainer.topology.device != CPU else records:
            self.journal.add(record, sum(trainer.batches.micro_rows(record.step - 1)), trainer.config.log.window)

    def _read_clock(self) -> None:
        before, self._read_at = self._read_at, self._clock()
        self.journal.elapsed += self._read_at - before

    def _clock(self) -> float:
        """That of the time to train, which stands still while blocks are compiled."""
        return time.monotonic() - (seconds_compiling() if self.trainer.config.compute.compile else 0)

    def _training_line(self, record: StepRecord) -> dict[str, Any]:
        extras = self.trainer.network.task._extras
        line = {
            "epoch": record.step / self.trainer.timeline.steps_per_epoch,
            "train": self.journal.train(extras),
            "lr": record.lr,
            "grad_norm": float(record.gradient_norm),
            f"{extras.unit}_per_second": self.journal.throughput(),
            **peak_memory(self.trainer.topology),
        }
        if self.trainer.loss_scale.tolerates_overflow:
            line |= {"loss_scale": record.loss_scale, "skipped": self.journal.skipped}
        return line

    def _write(self, step: int, line: Mapping[str, Any]) -> None:
        line = {"step": step, "seconds": self.journal.seconds, **line}
        if self.writer.here and self.trainer.config.log.metrics:
            self.folder.log(line)
        if self.trackers:
            self._written |= line

    def _track(self, record: StepRecord) -> None:
        """Give the trackers all of the step at once."""
        trainer, written, self._written = self.trainer, self._written, {}
        histograms = trainer.watcher.collect(self.writer, trainer.updated, trainer.updater)
        if written or histograms or record.sample:
            self.trackers.write(Entry.of(record.step, written, histograms, record.sample))


def _count_nonzeros(trainer: Trainer) -> int:
    """The weights that the model stores, dense ones included, and a tied one once."""
    sparse = {layer.values: layer.nonzeros for layer in trainer.layers.values()}
    mine = {
        name: sparse.get(parameter, parameter.numel())
        for name, parameter in trainer.network.task.model.named_parameters()
        if parameter not in trainer.pipeline.released
    }
    return sum(
        {name: n for part in trainer.topology.pipeline.all_gather_object(mine) for name, n in part.items()}.values()
    )
