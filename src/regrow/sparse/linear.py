"""A linear layer that stores only its non-zero weights."""

from typing import Self

import torch
from torch import Tensor, nn

from regrow.sparse.kernels import Plan, sparse_linear
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pattern import BlockSize, Grid
from regrow.sparse.recording import recorded


class SparseLinear(SparseLayer, nn.Linear):  # type: ignore[misc, override]
    """`nn.Linear` with `density` of its weights, at random positions. `block` is as in `sparsify`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        density: float,
        *,
        block: BlockSize = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(Grid(out_features, in_features, block), density, bias, device, dtype)

    @classmethod
    def from_mask(
        cls, mask: Tensor, weight: Tensor | None = None, *, block: BlockSize = 1, bias: bool | Tensor | None = True
    ) -> Self:
        """A layer whose connections are the non-zeros of `mask`, `[out_features, in_features]`, in whole blocks.

        It copies its weights from the dense `weight`, and its bias from a tensor. What is not given is drawn afresh.
        """
        return cls._masked(("out_features", "in_features"), mask, weight, block, bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {super().extra_repr()}"

    def _hold(self, grid: Grid, positions: Tensor, values: nn.Parameter, bias: nn.Parameter | None) -> None:
        super()._hold(grid, positions, values, bias)
        self.in_features, self.out_features = grid.in_features, grid.out_features

    def _compute(self, input: Tensor, plan: Plan) -> Tensor:
        values = self._active_values()
        return recorded(sparse_linear(input, values, self.bias, plan), input, values, self._recorder)

    def _compute_densely(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.dense_weight(), self.bias)
