"""Finding the first value of a step that is not finite."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from regrow.model.blocks import Block


@dataclass(frozen=True, order=True)
class Fault:
    """Faults sort as one process would meet them, whichever processes did."""

    micro: int
    backward: bool
    depth: int
    place: str

    def __str__(self) -> str:
        return f"the first value that is not finite is in {self.place}, in micro-batch {self.micro}"


@dataclass
class Inspector:
    """Looks at what passes between the blocks of this process."""

    faults: list[Fault] = field(default_factory=list)

    def data(self, micro: int, tensors: Iterable[Tensor]) -> None:
        if any(map(_is_bad_activation, tensors)):
            self.faults.append(Fault(micro, False, -1, "the input data"))

    def output(self, micro: int, block: Block, tensors: Iterable[Tensor]) -> None:
        if any(map(_is_bad_activation, tensors)):
            self.faults.append(Fault(micro, False, block.index, f"the output of block {block.name!r}"))

    def loss(self, micro: int, last: Block, terms: Iterable[Tensor]) -> None:
        if not all(term.isfinite() for term in terms):
            self.faults.append(Fault(micro, False, last.index + 1, f"the loss on the output of block {last.name!r}"))

    def gradients(self, micro: int, block: Block, tensors: Iterable[Tensor | None]) -> None:
        if not all(tensor is None or tensor.isfinite().all() for tensor in tensors):
            self.faults.append(Fault(micro, True, -block.index, f"the gradients of block {block.name!r}"))


def _is_bad_activation(tensor: Tensor) -> bool:
    """Minus infinity is let through, since masks are made of it. If it does harm, a later block will show a NaN."""
    return tensor.is_floating_point() and bool((tensor.isnan() | tensor.isposinf()).any())
