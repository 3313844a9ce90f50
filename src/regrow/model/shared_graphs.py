"""Boundaries at which there is nothing to do, so that a stage may run on through them.

A boundary seeds the generators, keeps tied gradients apart, and copies a tensor and its gradient to fresh, contiguous
memory. The layers named here draw nothing and write to no input. Given a contiguous matrix or its gradient, they return
a fresh and contiguous one. So between two of them every kernel meets the same values, strides and alignment with the
boundary as without it, and the bits do not depend on where a stage is cut.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from regrow.model.blocks import Block

_PLAIN = (nn.Linear, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


def blocks_sharing_a_graph(blocks: Sequence[Block], recomputed: Collection[int]) -> frozenset[int]:
    """The indices of the blocks that may share the graph of the one before, where what it gives them `is_matrix`."""
    uses = Counter(name for block in blocks for name in block.parameters)

    def is_plain(block: Block) -> bool:
        module = block.module
        return (
            type(module) in _PLAIN
            and not (block.foreign or block.compiled or getattr(module, "inplace", False))
            and block.index not in recomputed
            and all(uses[name] == 1 and type(weight) is nn.Parameter for name, weight in block.parameters.items())
            # The loss may return its gradient in any strides, which an activation function would pass on.
            and (block is not blocks[-1] or isinstance(module, nn.Linear))
        )

    return frozenset(block.index for before, block in pairwise(blocks) if is_plain(before) and is_plain(block))


def is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.layout == torch.strided and tensor.stride() == (tensor.shape[1], 1)
