"""One micro-batch through one stage's blocks, forward and backward.

Each block is an autograd graph of its own. So a boundary between two blocks is the same whether or not a process ends
there, and a weight that several blocks share has a gradient for each of them.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regrow.base.nest import tensors_in
from regrow.base.seeding import seed_all
from regrow.engine.blocks import Block, cut, standard_copy
from regrow.engine.faults import Inspector
from regrow.optim.precision import Precision

Gradients = Sequence[Tensor | None]
GradientSink = Callable[[tuple[str, int], int, Tensor], None]
"""Takes (parameter name, block index), the micro-batch and the gradient, which it may keep and change."""


@dataclass
class Visit:
    """What backward needs to know of a micro-batch's pass through a block."""

    block: Block
    address: Sequence[int | str]
    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass(frozen=True)
class Stage:
    """Consecutive blocks. `recomputed` holds the indices of those that keep only their input for backward."""

    blocks: Sequence[Block]
    recomputed: Collection[int]
    precision: Precision

    def forward(
        self, value: Any, micro: int, address: Sequence[int | str], inspector: Inspector | None
    ) -> tuple[Any, list[Visit]]:
        visits = []
        for block in self.blocks:
            value, inputs = cut(value)
            call = partial(block.call, value, self.precision, address)
            recomputed = block.index in self.recomputed and torch.is_grad_enabled()
            value = checkpoint(call, use_reentrant=False) if recomputed else call()
            outputs = tensors_in(value)
            if torch.is_grad_enabled():
                visits.append(Visit(block, address, inputs, outputs))
            if inspector:
                inspector.output(micro, block, outputs)
        return value, visits

    def backward(
        self, visits: list[Visit], gradients: Gradients, micro: int, sink: GradientSink, inspector: Inspector | None
    ) -> Gradients:
        """From the gradients of the stage's outputs to those of its inputs. Each visit is freed once it is used."""
        while visits:
            visit = visits.pop()
            if visit.block.foreign:
                seed_all(*visit.address, visit.block.index, "backward")
            propagate(visit.outputs, gradients)
            gradients = [None if leaf.grad is None else standard_copy(leaf.grad) for leaf in visit.inputs]
            found = dict(take_gradients(visit.block))
            if inspector:
                inspector.gradients(micro, visit.block, [*gradients, *found.values()])
            for name, gradient in found.items():
                sink((name, visit.block.index), micro, gradient)
        return gradients


def propagate(outputs: Sequence[Tensor], gradients: Gradients) -> None:
    """Run backward from those outputs that have a gradient and a use for it."""
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad and pair[1] is not None]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))


def take_gradients(block: Block) -> Iterator[tuple[str, Tensor]]:
    """Take the gradients off the block's parameters, each as a dense tensor with memory of its own."""
    seen = set()
    for name, parameter in block.parameters.items():
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            continue
        if gradient.is_sparse:
            gradient = gradient.to_dense()
        # Autograd hands out views without copying, so the two halves of `a + b.view_as(a)` get the same memory.
        memory = gradient.untyped_storage().data_ptr()
        yield name, gradient.clone() if memory in seen else gradient
        seen.add(memory)
