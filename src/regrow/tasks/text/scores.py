"""The losses and the metrics of the three problems."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from regrow.base.numbers import Number
from regrow.model.teacher import soft_loss
from regrow.tasks.text.config import Problem
from regrow.tasks.text.data import Targets
from regrow.tasks.text.model import Output

_PART = "part/"  # starts the names of the means that `derive` combines, and that are not reported themselves


def loss(problem: Problem, output: Output, targets: Targets) -> Tensor:
    if problem == "classes":
        return F.cross_entropy(output["logits"], targets.labels)
    distance = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
    return distance(output["logits"], targets.labels.to(output["logits"].dtype))


def teacher_loss(problem: Problem, output: Output, teacher: Output, targets: Targets, temperature: float) -> Tensor:
    """T^2 x KL(teacher || student), where each of several labels is a choice of its own. Numbers need no softening."""
    ours, theirs = output["logits"], teacher["logits"]
    if problem == "regression":
        return F.mse_loss(ours, theirs)
    if problem == "multi_label":
        ours, theirs = (F.pad(logits.reshape(-1, 1), (0, 1)) for logits in (ours, theirs))
    return soft_loss(ours, theirs, temperature)


def count(targets: Targets) -> int:
    return len(targets.labels)


def metrics(problem: Problem, output: Output, targets: Targets) -> dict[str, tuple[Number, Number]]:
    """What needs all of the data, as F1 and a correlation do, is scored only in validation."""
    if targets.augmented:
        return {}
    logits, labels, rows = output["logits"], targets.labels, count(targets)
    if problem == "regression":
        x, y = logits.double(), labels.double()
        moments = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y} if targets.validates else {}
        parts = {_PART + name: (values.sum(), rows) for name, values in moments.items()}
        return {"mean_absolute_error": ((x - y).abs().sum(), rows), **parts}
    if problem == "classes":
        chosen, actual = (F.one_hot(each, logits.shape[1]).bool() for each in (logits.argmax(1), labels))
    else:
        chosen, actual = logits > 0, labels.bool()
    found: dict[str, tuple[Number, Number]] = {"accuracy": ((chosen == actual).all(1).sum(), rows)}
    if targets.validates:  # a class's F1 is twice its hits, over how often it is either chosen or right
        hits, cases = torch.stack([2 * (chosen & actual).sum(0), chosen.sum(0) + actual.sum(0)]).tolist()
        found |= {f"{_PART}{index}": (hits[index], size) for index, size in enumerate(cases) if size}
    return found


def derive(problem: Problem, means: dict[str, float]) -> dict[str, float]:
    parts = {name.removeprefix(_PART): mean for name, mean in means.items() if name.startswith(_PART)}
    reported = {name: mean for name, mean in means.items() if not name.startswith(_PART)}
    if not parts:
        return reported
    if problem != "regression":
        return reported | {"macro_f1": math.fsum(parts.values()) / len(parts)}
    x, y = parts["x"], parts["y"]
    spreads = (parts["xx"] - x * x) * (parts["yy"] - y * y)
    return reported | {"pearson": (parts["xy"] - x * y) / math.sqrt(spreads) if spreads > 0 else 0.0}
