"""What the labels of a table mean, and whether a pretrained head has the same."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.names import suggest
from regrow.base.wording import listed
from regrow.tasks.text.columns import Example
from regrow.tasks.text.config import Problem

_PROBLEM_TYPES: dict[Problem, str] = {
    "classes": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FEW = 20

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Labels:
    """What a model's outputs stand for."""

    problem: Problem
    names: tuple[str, ...]

    @classmethod
    def of_model(cls, config: Any) -> Self:
        names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
        stated = (problem for problem, name in _PROBLEM_TYPES.items() if name == config.problem_type)
        return cls(next(stated, "regression" if len(names) == 1 else "classes"), names)

    @classmethod
    def of_data(cls, examples: Sequence[Example], problem: Problem | None) -> Self:
        problem = problem or _problem_of(examples)
        if problem == "regression":
            return cls(problem, ("value",))
        names = sorted({name for example in examples for name in names_in(example)})
        if all(map(_NUMBER.fullmatch, names)):
            names.sort(key=float)
        alike = defaultdict(list)
        for name in names:
            alike[float(name) if _NUMBER.fullmatch(name) else name.casefold()].append(repr(name))
        if twins := [" and ".join(group) for group in alike.values() if len(group) > 1]:
            log.warning("These count as different classes; spell them alike if they are not: %s.", listed(twins))
        return cls(problem, tuple(names))

    @property
    def config_fields(self) -> dict[str, Any]:
        return {
            "problem_type": _PROBLEM_TYPES[self.problem],
            "id2label": dict(enumerate(self.names)),
            "label2id": {name: index for index, name in enumerate(self.names)},
        }

    @property
    def are_nameless(self) -> bool:
        """Whether they are such as unrelated data sets have in common: numbers, placeholders, or yes and no."""
        plain = {name.removeprefix("LABEL_").casefold() for name in self.names}
        is_yes_or_no = plain in ({"true", "false"}, {"yes", "no"})
        return self.problem == "regression" or is_yes_or_no or all(map(_NUMBER.fullmatch, plain))

    def index_of(self) -> dict[str, int]:
        """Data may also give a class by its number, unless the names are numbers themselves."""
        numbers = range(0 if any(map(_NUMBER.fullmatch, self.names)) else len(self.names))
        return {str(index): index for index in numbers} | {name: index for index, name in enumerate(self.names)}

    def targets(self, examples: Sequence[Example], *, by_number: bool) -> Tensor:
        """Class indices `[rows]`, or floats `[rows, outputs]`."""
        if self.problem == "regression":
            return torch.tensor([[_number(example)] for example in examples])
        index_of = self.index_of() if by_number else {name: index for index, name in enumerate(self.names)}
        unknown = {name: each for each in reversed(examples) for name in names_in(each) if name not in index_of}
        if unknown:
            name, example = min(unknown.items(), key=lambda entry: entry[1].row)
            others = f" (nor {listed([repr(each) for each in sorted(unknown) if each != name])})" * (len(unknown) > 1)
            raise InputError(
                f"{example.place} has the class {name!r}, which the model is not trained on{others}; "
                f"add it to the training data, or leave out or correct these rows: {suggest(name, self.names)}"
            )
        if self.problem == "multi_label":
            targets = torch.zeros(len(examples), len(self.names))
            for row, example in enumerate(examples):
                targets[row, [index_of[name] for name in names_in(example)]] = 1
            return targets
        if wrong := next((example for example in examples if len(names_in(example)) != 1), None):
            raise InputError(f"{wrong.place} has {len(names_in(wrong)) or 'no'} labels; give it one, or leave it out")
        return torch.tensor([index_of[names_in(example)[0]] for example in examples])


def names_in(example: Example) -> tuple[str, ...]:
    label = example.label
    return label if isinstance(label, tuple) else (label,) * bool(label)


def _problem_of(examples: Sequence[Example]) -> Problem:
    if any(isinstance(example.label, tuple) for example in examples):
        return "multi_label"
    counts, path = Counter(name for example in examples for name in names_in(example)), examples[0].path
    numbers = [name for name in counts if _NUMBER.fullmatch(name.replace(",", "."))]
    fractions = [name for name in numbers if float(name.replace(",", ".")) % 1]
    if fractions and len(numbers) == len(counts) > _FEW and not any("," in name for name in counts):
        return "regression"
    for name in counts:
        for separator in ",;|":
            if separator in name and all(part.strip() in counts for part in name.split(separator)):
                raise InputError(
                    f"{path} has the label {name!r}, which may be several; if so, give data.label_separator "
                    f"{separator!r}, and if not, set data.problem to classes"
                )
    are_rare = len(counts) > max(_FEW, len(examples) / 2)
    if 2 * len(numbers) > len(counts) and (fractions or are_rare):
        raise InputError(
            f"the labels of {path}, such as {(fractions or numbers)[0]!r}, may be classes or amounts; "
            "set data.problem to classes or regression"
        )
    if are_rare:
        raise InputError(
            f"{path} has {len(counts):,} classes in {len(examples):,} rows, such as {next(iter(counts))!r:.60}; "
            "give the right column as data.label_key, or set data.problem to classes if they are meant"
        )
    return "classes"


def _number(example: Example) -> float:
    label = example.label
    if not (isinstance(label, str) and _NUMBER.fullmatch(label) and math.isfinite(float(label))):
        raise InputError(f"{example.place} has the label {label!r:.60}; give a number, written as in 1234.5")
    return float(label)
