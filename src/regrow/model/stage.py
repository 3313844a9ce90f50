"""One micro-batch through one stage's blocks, forward and backward.

Each block is an autograd graph of its own. So a boundary between two blocks is the same whether or not a process ends
there, and a weight that several blocks share has a gradient for each of them. The exceptions are in
`blocks_sharing_a_graph`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regrow.base.pytree import tensors_in
from regrow.base.seeding import keeping_generators, seed_all
from regrow.model.blocks import Block, cut, standard_copy
from regrow.model.non_finite import Inspector
from regrow.model.teacher import Teacher
from regrow.optim.precision import Precision

Gradients = Sequence[Tensor | None]
GradientSink = Callable[[tuple[str, int], int, Tensor], None]
"""Takes (parameter name, block index), the micro-batch and the gradient, which it may keep and change."""
Observer = Callable[[int, Block, list[Tensor]], None]
"""Is shown the micro-batch, a block and its outputs."""

_PLAIN = (nn.Linear, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


@dataclass
class Visit:
    """What backward needs to know of a micro-batch's pass through a block, and through those joined to it."""

    blocks: list[Block]
    address: Sequence[int | str]
    inputs: list[Tensor]
    outputs: list[Tensor]
    terms: list[Tensor]
    """What the block adds to the loss."""


@dataclass(frozen=True)
class Stage:
    """Consecutive blocks. `recomputed` holds the indices of those that keep only their input for backward.

    `joined` holds those of the blocks that need no boundary before them.
    """

    blocks: Sequence[Block]
    recomputed: Collection[int]
    joined: Collection[int]
    precision: Precision

    def forward(
        self,
        value: Any,
        micro: int,
        address: Sequence[int | str],
        observers: Sequence[Observer],
        teacher: Teacher | None = None,
    ) -> tuple[Any, dict[str, Tensor], list[Visit]]:
        """The output and the blocks' terms of the loss. With `observers`, every block is a visit of its own.

        With a `teacher`, the value and the output are pairs: the student's and the teacher's.
        """
        value, taught = value if teacher else (value, None)
        terms: dict[str, Tensor] = {}
        visits: list[Visit] = []
        for block in self.blocks:
            if visits and block.index in self.joined and not (observers or teacher) and is_matrix(value):
                with self.precision.autocast():
                    value = block.module(value)
                visits[-1].blocks.append(block)
                visits[-1].outputs = [value]
                continue
            if teacher:
                taught = teacher.call(block.index, taught)
            value, inputs = cut(value)
            call: Callable[[], Any] = partial(block.call, value, self.precision, address)
            recomputed = block.index in self.recomputed and torch.is_grad_enabled()
            if recomputed and block.foreign:  # `checkpoint` puts back only PyTorch's, and backward may draw from others
                call = keeping_generators()(call)
            value = checkpoint(call, use_reentrant=False) if recomputed else call()
            outputs, added = tensors_in(value), block.terms(value)
            if teacher:
                added |= teacher.block_terms(block, value, taught)
            terms |= added
            if torch.is_grad_enabled():
                visits.append(Visit([block], address, inputs, outputs, [*added.values()]))
            for observe in observers:
                observe(micro, block, outputs)
        return (value, taught) if teacher else value, terms, visits

    def backward(
        self,
        visits: list[Visit],
        gradients: Gradients,
        term_weight: float,
        micro: int,
        sink: GradientSink,
        inspector: Inspector | None,
    ) -> Gradients:
        """From the gradients of the stage's outputs to those of its inputs. Each visit is freed once it is used."""
        while visits:
            visit = visits.pop()
            first = visit.blocks[0]
            if first.foreign:
                seed_all(*visit.address, first.index, "backward")
            weights = [torch.full_like(term, term_weight) for term in visit.terms]
            propagate([*visit.outputs, *visit.terms], [*gradients, *weights])
            gradients = [None if leaf.grad is None else standard_copy(leaf.grad) for leaf in visit.inputs]
            found = take_gradients(visit.blocks)
            if inspector:
                inspector.gradients(micro, first, [*gradients, *found.values()])
            for use, gradient in found.items():
                sink(use, micro, gradient)
        return gradients


def propagate(outputs: Sequence[Tensor], gradients: Gradients) -> None:
    """Run backward from those outputs that have a gradient and a use for it."""
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad and pair[1] is not None]
    if pairs:
        roots, starts = zip(*pairs, strict=True)
        torch.autograd.backward(roots, starts)


def take_gradients(blocks: Sequence[Block]) -> dict[tuple[str, int], Tensor]:
    """Take the gradients off the blocks' parameters, each as a dense tensor with memory of its own."""
    found, seen = {}, set()
    for block in blocks:
        for name, parameter in block.parameters.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if gradient.is_sparse:
                gradient = gradient.to_dense()
            # Autograd hands out views without copying, so the two halves of `a + b.view_as(a)` get the same memory.
            memory = gradient.untyped_storage().data_ptr()
            found[name, block.index] = gradient.clone() if memory in seen else gradient
            seen.add(memory)
    return found


def blocks_sharing_a_graph(blocks: Sequence[Block], recomputed: Collection[int]) -> frozenset[int]:
    """The indices of the blocks that may share the graph of the one before, where what it gives them `is_matrix`.

    A boundary seeds the generators, keeps tied gradients apart, and copies a tensor and its gradient to fresh memory.
    The `_PLAIN` layers draw nothing, write to no input, and turn a contiguous matrix or its gradient into a fresh and
    contiguous one. So between two of them every kernel meets the same values, strides and alignment with the boundary
    as without it, and the bits do not depend on where a stage is cut.
    """
    uses = Counter(name for block in blocks for name in block.parameters)

    def is_plain(block: Block) -> bool:
        module = block.module
        return (
            type(module) in _PLAIN
            and not (block.foreign or block.compiled is not None or getattr(module, "inplace", False))
            and block.index not in recomputed
            and all(uses[name] == 1 and type(weight) is nn.Parameter for name, weight in block.parameters.items())
            # The loss may return its gradient in any strides, which an activation function would pass on.
            and (block is not blocks[-1] or isinstance(module, nn.Linear))
        )

    return frozenset(block.index for before, block in pairwise(blocks) if is_plain(before) and is_plain(block))


def is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.layout == torch.strided and tensor.stride() == (tensor.shape[1], 1)
