"""Wanda and SparseGPT for one layer: which weights to keep, given the inputs that it meets.

Both work on the layer's matrix as its `Grid` orders it, with zeros up to whole blocks. A block's score is the sum of
its weights' scores.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regrow.sparse.conv import SparseConv2d
from regrow.sparse.conversion import weight_of
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pattern import Grid

CALIBRATED = ("wanda", "sparsegpt")  # the values of `init` that need calibration

_GROUP = 128  # the inputs among which SparseGPT chooses at once; a multiple of every block size
_DAMPING = 0.01


class InputStatistics:
    """The sum of x x^T over a layer's inputs x for SparseGPT, and only its diagonal for Wanda."""

    def __init__(self, layer: nn.Module, grid: Grid, method: str) -> None:
        self._layer, self._grid, self._full = layer, grid, method == "sparsegpt"
        self.total: Tensor | None = None

    def add(self, inputs: Tensor) -> None:
        grid = self._grid
        inputs = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        missing = -grid.in_features % grid.block_inputs
        if not grid.kernel:
            self._add_rows(F.pad(inputs.reshape(-1, grid.in_features), (0, missing)))
            return
        geometry = SparseConv2d._geometry(self._layer)  # type: ignore[arg-type]
        for image in inputs.reshape(-1, *inputs.shape[-3:]):  # one at a time, since windows repeat each pixel
            padded = F.pad(image, (*geometry.padding, 0, missing))
            windows = F.unfold(padded, grid.kernel, tuple(geometry.dilation), 0, tuple(geometry.stride))
            self._add_rows(windows.unflatten(0, (len(padded), -1)).permute(2, 1, 0).flatten(1))

    def _add_rows(self, rows: Tensor) -> None:
        if self.total is None:
            self.total = rows.new_zeros([rows.shape[1]] * (2 if self._full else 1))
        if self._full:
            self.total.addmm_(rows.T, rows)  # autocast leaves an operation in place alone
        else:
            self.total += rows.square().sum(0)


def prune_layer(layer: nn.Module, grid: Grid, count: int, statistics: Tensor) -> tuple[Tensor, Tensor]:
    """The positions and values of `count` blocks, chosen among those that the layer has and are not pruned already."""
    weight = layer.dense_weight() if isinstance(layer, SparseLayer) else weight_of(layer)
    blocks = grid.as_blocks(weight)
    present = (grid.as_blocks(layer.mask()) if isinstance(layer, SparseLayer) else blocks != 0).any(-1).any(-1)
    matrix = blocks.transpose(1, 2).flatten(2).flatten(0, 1).to(statistics.dtype)
    if statistics.ndim == 1:
        kept = _wanda(matrix, statistics, present, count, grid)
    else:
        matrix, kept = _sparsegpt(matrix, statistics, present, count, grid)
    positions = kept.flatten().nonzero()[:, 0].to(grid.index_dtype)
    return positions, grid.take(matrix, positions).to(weight.dtype)


def _wanda(matrix: Tensor, squares: Tensor, present: Tensor, count: int, grid: Grid) -> Tensor:
    scores = _block_scores(matrix.abs() * squares.sqrt(), present, grid)
    return _highest(scores, _share_out(count, present.sum(1)))


def _sparsegpt(matrix: Tensor, hessian: Tensor, present: Tensor, count: int, grid: Grid) -> tuple[Tensor, Tensor]:
    """The corrected matrix, and which of its blocks are kept."""
    (down, across), alive = grid.block_shape, hessian.diagonal() > 0
    factor = _inverse_factor(hessian, grid.in_features * grid.taps)
    columns = matrix.T.clone(memory_format=torch.contiguous_format)
    groups = present.split(_GROUP // across, dim=1)
    shares = _share_out(count, torch.stack([group.sum() for group in groups]))
    chosen = []
    for index, group in enumerate(groups):
        span = slice(index * _GROUP, (index + 1) * _GROUP)
        weights, own = columns[span], factor[span, span]
        # An input that is always zero costs nothing to lose. The damping alone would give it a score.
        scores = _block_scores((weights.T / own.diagonal() * alive[span]).square(), group, grid)
        chosen.append(_highest(scores.reshape(1, -1), shares[index, None]).view_as(group))
        cut = ~chosen[-1].T.repeat_interleave(across, 0).repeat_interleave(down, 1)
        errors = cut / own.diagonal()[:, None]
        for column, error in enumerate(errors):
            error *= weights[column]
            weights[column + 1 :].addr_(own[column, column + 1 :], error, alpha=-1)
        columns[span.stop :].addmm_(factor[span, span.stop :].T, errors, alpha=-1)
    return columns.T, torch.cat(chosen, dim=1)


def _inverse_factor(hessian: Tensor, inputs: int) -> Tensor:
    """The upper Cholesky factor of the damped Hessian's inverse.

    It is the inverse of the Hessian's own factor with rows and columns reversed, which saves a second factorisation.
    """
    damped = hessian.flip(0, 1).double()
    damped /= damped.trace() / inputs
    damped.diagonal().add_(_DAMPING)
    lower = torch.linalg.cholesky(damped)
    inverse = torch.linalg.solve_triangular(lower, torch.eye(len(lower), out=damped), upper=False)
    del lower, damped  # each is twice as large as the Hessian
    return inverse.to(hessian.dtype).flip(0, 1).contiguous()


def _block_scores(scores: Tensor, present: Tensor, grid: Grid) -> Tensor:
    down, across = grid.block_shape
    return scores.unflatten(1, (-1, across)).unflatten(0, (-1, down)).sum((1, 3)).masked_fill(~present, -1)


def _share_out(count: int, sizes: Tensor) -> Tensor:
    """Whole numbers that add up to `count`, in proportion to `sizes`."""
    ends = sizes.cumsum(0) * count // sizes.sum()
    return ends.diff(prepend=ends.new_zeros(1))


def _highest(scores: Tensor, counts: Tensor) -> Tensor:
    """A mask of each row's `counts` highest scores. Ties go to the first."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    leading = torch.arange(scores.shape[1], device=scores.device) < counts[:, None]
    return torch.empty_like(leading).scatter_(1, order, leading)
