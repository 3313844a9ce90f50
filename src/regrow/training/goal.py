"""Judging a series of evaluations: the best of them, and the first to reach the target."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.config.recording import EvalSection

Evaluation = Mapping[str, Any]
"""It has a `step`, an `epoch` and the scores as `val`."""

_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte", "error")
_HIGHER_IS_BETTER = ("accuracy", "exact_match", "f1")
_STATE_IT = "give eval.better: higher or lower"
_NEAR_MISS = 0.02


@dataclass(frozen=True)
class Goal:
    """The validation metric that judges a run, and the value to reach."""

    metric: str
    target: float | None
    higher_is_better: bool
    first_step: int = 0
    """Earlier steps do not count, since gradual pruning has not yet reached its final density."""

    @classmethod
    def of(cls, section: EvalSection, preferred: str | None, val: Mapping[str, float], first_step: int = 0) -> "Goal":
        """`val` is any evaluation's scores, which show what metrics the task has."""
        if section.metric and section.metric not in val:
            raise InputError(f"eval.metric is {section.metric!r}, which is not scored; {suggest(section.metric, val)}")
        metric = section.metric or preferred or ("accuracy" if "accuracy" in val else "loss")
        higher = metric.endswith(_HIGHER_IS_BETTER) or metric == "top5"
        if section.better or higher or metric.endswith(_LOWER_IS_BETTER):
            return cls(metric, section.target, section.better == "higher" if section.better else higher, first_step)
        if section.target is not None:
            raise InputError(f"eval.target is a value of {metric!r}, which may be better either way; {_STATE_IT}")
        return cls("loss", None, higher_is_better=False, first_step=first_step)

    def notice(self, section: EvalSection) -> str | None:
        """What to tell someone whose `eval.metric` does not judge the run."""
        if section.metric in (None, self.metric):
            return None
        return f"{section.metric!r} may be better either way, so the loss decides which step is best; {_STATE_IT}"

    def best_of(self, evaluations: Sequence[Evaluation]) -> Evaluation:
        """Of equals, the earliest. While no step counts, the latest."""
        ordered = sorted(evaluations, key=lambda evaluation: evaluation["step"])
        return max(filter(self.counts, ordered), key=self.merit, default=ordered[-1])

    def counts(self, evaluation: Evaluation) -> bool:
        return bool(evaluation["step"] >= self.first_step)

    def merit(self, evaluation: Evaluation) -> float:
        """Higher is better, and a score that is missing or NaN is the worst."""
        value = evaluation["val"].get(self.metric, math.nan)
        return -math.inf if math.isnan(value) else self._sign * value

    def is_reached(self, evaluation: Evaluation) -> bool:
        reached = self.target is not None and self.merit(evaluation) >= self._sign * self.target
        return reached and self.counts(evaluation)

    def summary(self, evaluations: Sequence[Evaluation]) -> dict[str, Any]:
        """The best, and with a target the first that reaches it.

        The `score` serves hyperparameter searches. It is one over the epochs that it took to reach the target, and if
        none did, it is that of the best, shrunk by how far short it fell.
        """
        ordered = sorted(evaluations, key=lambda evaluation: evaluation["step"])
        best = self.best_of(ordered)
        if self.target is None:
            return {"metric": self.metric, "best": best}
        first = next(filter(self.is_reached, ordered), None)
        miss = min(self.merit(first or best) - self._sign * self.target, 0) / _NEAR_MISS
        epoch = (first or best).get("epoch")
        score = math.exp(-miss * miss / 2) / epoch if epoch else None
        return {"metric": self.metric, "best": best, "target": self.target, "first_at_target": first, "score": score}

    @property
    def _sign(self) -> int:
        return 1 if self.higher_is_better else -1
