"""A frozen teacher, whose blocks run beside the student's and add terms to its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regrow.base.deferred import tensors_of
from regrow.base.errors import InputError
from regrow.base.pytree import tensors_in
from regrow.base.task import Task
from regrow.config.schema import DistillSection
from regrow.model.blocks import Block, blocks_of, widen
from regrow.model.lessons import Lessons, joined
from regrow.model.objective import IGNORED, TEACHER, is_labels
from regrow.optim.precision import Precision

_EPS = 1e-6


@dataclass(frozen=True)
class Teacher:
    """`spans` has, for each of the student's blocks, the teacher's that run in its stage and end at its depth."""

    section: DistillSection
    student: Task
    spans: Sequence[Sequence[Block]]
    precision: Precision
    shifted: bool
    checksum: str
    lessons: Lessons | None = None
    """If the results are kept. What passes from block to block is then a list, with an entry for each sample."""
    flops: Sequence[int] = ()
    """For each of the student's blocks, of the teacher's work on a micro-batch, as a mean over the run."""
    kept_bytes: Sequence[int] = ()
    """For each of the student's blocks, about how much is kept."""
    output_bytes: Sequence[int] = ()
    """For each of the student's blocks, what the teacher passes on for a micro-batch."""

    @classmethod
    def of(
        cls,
        teacher: Task,
        student: Task,
        count: int,
        section: DistillSection,
        precision: Precision,
        checksum: str,
        *,
        shifted: bool,
    ) -> Self:
        """For a student of `count` blocks. It freezes the teacher's model."""
        blocks = blocks_of(teacher)
        for module in (teacher.model, *(block.module for block in blocks)):
            module.eval().requires_grad_(False)
        precision.cast_model(teacher.model)
        ends = _span_ends(count, len(blocks))
        if section.blocks and not section.outputs and not any(ends[:-1]):
            raise InputError("the student and its teacher have no blocks to compare; give distill.outputs a weight")
        spans = [blocks[start:stop] for start, stop in pairwise([0, *ends])]
        return cls(section, student, spans, precision, shifted, checksum)

    def modules(self, index: int) -> list[nn.Module]:
        """Those that run with one of the student's blocks."""
        return [block.module for block in self.spans[index]]

    def tensors(self, index: int) -> set[Tensor]:
        return set(tensors_of(*self.modules(index)))

    def bytes_with(self, index: int) -> int:
        """The weights and the kept results that lie with one of the student's blocks."""
        return sum(tensor.nbytes for tensor in self.tensors(index)) + self.kept_bytes[index]

    @torch.no_grad()
    def call(self, index: int, value: Any) -> Any:
        if self.lessons is None:
            return self._compute(index, value)
        samples = value if index else self.lessons.samples_of(value)
        return self.lessons.through(index, samples, partial(self._compute, index))

    def _compute(self, index: int, value: Any) -> Any:
        for block in self.spans[index]:
            value = block.call(value, self.precision, ("teacher",))
        return value

    def feature_bytes(self, block: Block, taught: Any) -> int:
        """The size of a block's output for a micro-batch, without its padding."""
        features = self.student.features if self._has_features(block) else None
        return sum(tensor.nbytes for tensor in tensors_in(features(taught) if features else taught))

    def block_terms(self, block: Block, output: Any, taught: Any) -> dict[str, Tensor]:
        """SquareHead: the squared distance between the hidden states, over the teacher's mean square."""
        if not (self.section.blocks and self._has_features(block)):
            return {}
        features = self.student.features or _first_float
        ours, parts = features(widen(output)), [features(widen(each)) for each in self._outputs(taught)]
        theirs = joined(parts)
        if ours is None or theirs is None or not ours.numel():
            return {}
        if ours.shape != theirs.shape:
            raise InputError(
                f"block {block.name!r} gives {list(ours.shape)}, and its teacher {list(theirs.shape)}; give "
                "distill.blocks: 0 for a teacher of another width"
            )
        distance = F.mse_loss(ours, theirs) / (theirs.square().mean() + _EPS)
        return {f"features@{block.index}": self.section.blocks * distance}

    def weighted(self, own: Mapping[str, Tensor], output: Any, taught: Any, target: Any) -> dict[str, Tensor]:
        """The task's `own` terms with their weight, and the distance to the teacher's output."""
        section, distance = self.section, self.student.teacher_loss or self._distance
        terms = {name: section.labels * term for name, term in own.items()}
        if section.outputs:
            theirs = widen(joined(self._outputs(taught)))
            terms[TEACHER] = section.outputs * distance(output, theirs, target, section.temperature)
        return terms

    def _has_features(self, block: Block) -> bool:
        return bool(self.spans[block.index]) and block.index < len(self.spans) - 1

    def _outputs(self, taught: Any) -> list[Any]:
        return [output for _, output in taught] if self.lessons else [taught]

    def _distance(self, output: Any, taught: Any, target: Any, temperature: float) -> Tensor:
        ours, theirs = (getattr(each, "logits", each) for each in (output, taught))
        if not isinstance(ours, Tensor):
            raise InputError(f"the model's output is a {type(output).__name__} and no logits; give Task.teacher_loss")
        if ours.shape != theirs.shape:
            raise InputError(
                f"the model gives {list(ours.shape)}, and its teacher {list(theirs.shape)}; give a teacher that was "
                "trained on the same classes"
            )
        if not is_labels(target) or ours.ndim != target.ndim + 1:
            return F.mse_loss(ours, theirs)
        if ours.shape[:-1] != target.shape:  # the classes come second, as `F.cross_entropy` takes them
            ours, theirs = ours.movedim(1, -1), theirs.movedim(1, -1)
        labelled = target != IGNORED
        if self.shifted:
            labelled = F.pad(labelled[..., 1:], (0, 1))
        return soft_loss(ours, theirs, temperature, labelled)


def soft_loss(ours: Tensor, theirs: Tensor, temperature: float, labelled: Tensor | None = None) -> Tensor:
    """T^2 x KL(teacher || student) over the last dimension, as a mean over the positions that are `labelled`."""
    ours, theirs = (ours / temperature).log_softmax(-1), (theirs / temperature).log_softmax(-1)
    each = (theirs.exp() * (theirs - ours).masked_fill(theirs.isneginf(), 0)).sum(-1)  # a masked class adds nothing
    return temperature**2 * (each.mean() if labelled is None else (each * labelled).sum() / labelled.sum())


def _span_ends(count: int, teacher_count: int) -> list[int]:
    """The first and the last block have one each, and the others share the rest evenly.

    Where that cannot be done, the whole teacher runs with the last block.
    """
    if count == teacher_count:
        return list(range(1, count + 1))
    if not 2 < count < teacher_count:
        return [0] * (count - 1) + [teacher_count]
    middle, theirs = count - 2, teacher_count - 2
    return [1, *(1 + -(-(layer + 1) * theirs // middle) for layer in range(middle)), teacher_count]


def _first_float(output: Any) -> Tensor | None:
    return next(filter(Tensor.is_floating_point, tensors_in(output)), None)
