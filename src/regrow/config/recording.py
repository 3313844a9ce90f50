"""The sections that decide what a run records. None of them changes the weights."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from regrow.config.lengths import Interval, IntervalOrTime, Length
from regrow.config.section import Names, OneOrMore, Section


class LogSection(Section):
    """What a run says and writes while it trains."""

    level: Literal["debug", "info", "warning", "error"] = "info"
    """The least important messages that are shown."""
    progress: bool = True
    """Show a progress bar, or plain lines when there is no terminal."""
    metrics: bool = True
    """Compute the task's training metrics and write `metrics.jsonl`. Turn it off for peak throughput."""
    every: Interval = 10
    """How often a line of training metrics is written."""
    start: Length | None = None
    """When the first line is written, such as `2 epochs`. The interval counts from there."""
    window: PositiveInt = 10
    """A logged value is the mean over this many steps."""
    patterns: bool = False
    """Save the sparse layers' positions at the start and after every regrowth."""
    samples: bool = False
    """Show a prediction beside its target with each line of metrics, where the task can decode one."""
    check_finite: bool = False
    """Stop at the first activation or gradient that is not finite, and name its block."""
    mlperf: bool = False
    """Write the run's events to `mlperf.log`, in MLPerf's format."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], OneOrMore] = ()
    """Also send the metrics and samples to `tensorboard`, to `wandb` (Weights & Biases) or to both."""
    histograms: Interval | None = None
    """How often the trackers get histograms of the weights, gradients, optimiser state and growth scores."""
    activations: Names = ()
    """Name patterns of the blocks whose outputs get histograms too."""
    bins: Annotated[int, Field(ge=1, le=512)] = 64
    """The bins of a histogram, at most 512."""
    profile: bool = False
    """Write a PyTorch trace of five steps, and end with a table of where a step's time goes."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.histograms and not self.trackers:
            raise ValueError("log.histograms needs somewhere to go; give log.trackers: tensorboard, or wandb")
        if self.activations and not self.histograms:
            raise ValueError("log.activations needs log.histograms, which says how often, such as 100")
        return self


class EvalSection(Section):
    """When and how the validation data is scored."""

    enabled: bool = True
    """Score the validation data during the run and at its end."""
    every: Interval | None = None
    """How often. By default only at the end."""
    start: Length | None = None
    """When the first evaluation is. The interval counts from there."""
    checkpoints: bool = False
    """Score every checkpoint once training has ended. None is removed before that."""
    micro: PositiveInt | None = None
    """Samples scored at a time. By default as many as in a training micro-batch."""
    metric: str | None = None
    """The score that says which weights are best. By default the task's own, or else accuracy, or else the loss."""
    better: Literal["higher", "lower"] | None = None
    """Which way `metric` is better. Where neither this nor its name says so, the loss decides."""
    target: float | None = None
    """The value of that score to reach. The result names the first evaluation that does."""
    stop: bool = False
    """End the run at the first evaluation that reaches the target."""
    patience: PositiveInt | None = None
    """End the run once this many evaluations in a row have not improved on the best."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.stop and (self.target is None or (self.every is None and self.start is None)):
            raise ValueError("stopping at a target needs eval.target, and eval.every to check it on the way")
        if self.patience and (self.every is None or not self.enabled):
            raise ValueError("eval.patience counts evaluations, so it needs eval.enabled and eval.every")
        if self.better and not self.metric:
            raise ValueError("eval.better needs eval.metric, the score that it is about")
        if not self.enabled and (self.stop or self.checkpoints):
            raise ValueError(f"eval.{'stop' if self.stop else 'checkpoints'} needs eval.enabled")
        return self


class CheckpointSection(Section):
    """When checkpoints are saved, and how many stay."""

    enabled: bool = True
    """Save at intervals and at the end. A run that is stopped early is saved all the same."""
    every: IntervalOrTime | None = "10 min"
    """How often: steps, epochs, a share of the run, or a time."""
    start: Length | None = None
    """When the first checkpoint is saved. The interval counts from there."""
    keep: PositiveInt | Literal["best"] | None = 3
    """How many of the newest checkpoints stay beside the best. `null` keeps all, and `best` only the best of all."""
