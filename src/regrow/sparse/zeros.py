"""Telling the zeros that pruning left in a dense weight from those of initialisation and quantisation."""

import torch
from torch import Tensor

from regrow.sparse.pattern import Grid

KEEPING_ZEROS = ("nonzero", "pruned")  # the values of `init` that convert layers which were pruned before
LEAST_ZEROS = 0.05  # training leaves a weight at exactly zero far more rarely


def has_many_zeros(weights: Tensor) -> bool:
    return int(weights.count_nonzero()) <= (1 - LEAST_ZEROS) * weights.numel()


def looks_pruned(weight: Tensor) -> bool:
    """Whether a weight of `[out, in, *kernel]` has many zeros, and is not an identity or merely quantised."""
    if weight.is_meta or not weight.any() or not has_many_zeros(weight):
        return False
    nonzeros = int(weight.count_nonzero())
    if nonzeros <= len(weight) and int((weight == 1).count_nonzero()) == nonzeros:  # an identity
        return False
    # Quantisation rounds more weights to the steps next to zero than to zero itself.
    sizes = weight.flatten(1).abs()
    smallest = sizes.masked_fill(sizes == 0, torch.inf).amin(1, keepdim=True)
    return weight.numel() - nonzeros >= int((sizes == smallest).count_nonzero())


def scattered_zeros(weight: Tensor) -> float:
    """The share of zeros outside empty rows, columns and taps, or 0 if they form a shape, as an initialisation's do."""
    kept = (weight != 0).reshape(*weight.shape[:2], -1)
    kept = kept[kept.any((1, 2))][:, kept.any((0, 2))][:, :, kept.any((0, 1))]
    # Too short a line cannot show that its zeros are scattered.
    axes = [axis for axis in (0, 1) if kept.shape[axis] >= min(16, max(kept.shape[:2]))]
    one_run_a_line = any(kept.diff(dim=axis).count_nonzero(axis).max() <= 2 for axis in axes)  # triangles, rectangles
    diagonals = min(kept.shape[:2]) > 1 and torch.equal(kept[1:, 1:], kept[:-1, :-1])
    return 0 if one_run_a_line or diagonals else 1 - int(kept.count_nonzero()) / kept.numel()


def occupied(grid: Grid, entries: Tensor) -> Tensor:
    """The positions of the blocks in which a boolean tensor of the weight's shape is true anywhere."""
    return grid.as_blocks(entries).any((2, 3)).flatten().nonzero()[:, 0].to(grid.index_dtype)
