"""What the zeros in a dense weight say."""

import torch
from torch import Tensor

from regrow.sparse.pattern import Grid

_LEAST_ZEROS = 0.05  # training leaves a weight at exactly zero far more rarely


def has_many_zeros(weights: Tensor) -> bool:
    return int(weights.count_nonzero()) <= (1 - _LEAST_ZEROS) * weights.numel()


def looks_pruned(weight: Tensor) -> bool:
    """Whether a weight of `[out, in, *kernel]` has zeros that pruning made, and not its initialisation or rounding."""
    if weight.is_meta or not weight.any() or not has_many_zeros(weight):
        return False
    nonzeros = int(weight.count_nonzero())
    if nonzeros <= len(weight) and int((weight == 1).count_nonzero()) == nonzeros:  # an identity
        return False
    # Quantisation rounds more weights to the steps next to zero than to zero itself.
    sizes = weight.flatten(1).abs()
    smallest = sizes.masked_fill(sizes == 0, torch.inf).amin(1, keepdim=True)
    return weight.numel() - nonzeros >= int((sizes == smallest).count_nonzero())


def occupied(grid: Grid, entries: Tensor) -> Tensor:
    """The positions of the blocks in which a boolean tensor of the weight's shape is true anywhere."""
    return grid.as_blocks(entries).any((2, 3)).flatten().nonzero()[:, 0].to(grid.index_dtype)
