"""The sections that decide what a run records. None of them changes the weights."""

from typing import Literal

from pydantic import PositiveInt

from regrow.config.lengths import Interval, IntervalOrTime
from regrow.config.section import Section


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
    window: PositiveInt = 10
    """A logged value is the mean over this many steps."""
    patterns: bool = False
    """Save the sparse layers' positions at the start and after every regrowth."""
    samples: bool = False
    """Show a prediction beside its target with each line of metrics, where the task can decode one."""
    check_finite: bool = False
    """Stop at the first activation or gradient that is not finite, and name its block."""


class EvalSection(Section):
    """When and how the validation data is scored."""

    enabled: bool = True
    """Score the validation data during the run and at its end."""
    every: Interval | None = None
    """How often. By default only at the end."""
    micro: PositiveInt | None = None
    """Samples scored at a time. By default as many as in a training micro-batch."""


class CheckpointSection(Section):
    """When checkpoints are saved, and how many stay."""

    enabled: bool = True
    """Save at intervals and at the end. A run that is stopped early is saved all the same."""
    every: IntervalOrTime | None = "10 min"
    """How often: steps, epochs, a share of the run, or a time."""
    keep: PositiveInt | None = 3
    """How many of the newest checkpoints stay. `null` keeps them all."""
