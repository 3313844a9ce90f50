"""Layers whose weights are bytes, with a scale for each output. They are for inference.

A linear layer also turns each row of its input into bytes, with a scale and a zero of that row's own. So nothing is
calibrated, and a row's result does not depend on its batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.sparse.gaps import from_gaps
from regrow.sparse.kernels import cpu, inference
from regrow.sparse.pattern import Grid
from regrow.sparse.weight import DenseWeight

LINEAR_LIMIT = 63
"""With 7 bits, AVX2 adds two products without saturating, so every processor gives the same integers."""
STORED_LIMIT = 127
"""For weights that are widened before they are used."""


def quantized(values: Tensor, grid: Grid | None, positions: Tensor | None, limit: int) -> tuple[Tensor, Tensor]:
    """The integers and the scales of a dense weight `[outputs, ...]`, or of a sparse layer's values."""
    values = values.detach().cpu().float()
    if grid is None or positions is None:
        largest = values.flatten(1).abs().amax(1)
    else:
        rows = (positions.cpu() // grid.columns).long()[:, None].expand(values.shape[:2])
        by_block = values.new_zeros(grid.rows, grid.block_outputs).scatter_reduce(0, rows, values.abs().amax(2), "amax")
        largest = by_block.flatten()[: grid.out_features].clone()
    scales = largest / limit
    steps = _for_each(scales, values, grid, positions).clamp(min=torch.finfo(torch.float32).tiny)
    return (values / steps).round_().clamp_(-limit, limit).to(torch.int8).contiguous(), scales


def widened(values: Tensor, scales: Tensor, grid: Grid | None, positions: Tensor | None) -> Tensor:
    """The weights that `quantized` stood for."""
    return values * _for_each(scales, values, grid, positions)


def _for_each(scales: Tensor, values: Tensor, grid: Grid | None, positions: Tensor | None) -> Tensor:
    if grid is None or positions is None:
        return scales.view(-1, *[1] * (values.ndim - 1))
    by_block = F.pad(scales, (0, -len(scales) % grid.block_outputs)).view(grid.rows, -1, 1)
    return by_block[(positions // grid.columns).to(scales.device)]


class _Widened(DenseWeight):
    dtype = property(lambda self: self._layer.scales.dtype)


class Int8Layer(nn.Module):
    """Made only by loading a shipped folder.

    Attributes:
        values: The integers: `[outputs, inputs]`, or a sparse layer's blocks.
        scales: What each output's integers are multiples of.
        gaps: A sparse layer's pattern, or None.
    """

    values: Tensor
    scales: Tensor
    gaps: Tensor | None
    _grid: Grid
    _transposed: bool
    _name: str
    _is_hf_initialized = True

    @property
    def weight(self) -> Any:
        """`dense_weight()` for code that expects a float layer. It cannot be written to."""
        return self.dense_weight() if torch.compiler.is_compiling() else _Widened(self)  # type: ignore[arg-type]

    def dense_weight(self) -> Tensor:
        """The weights as a new tensor of floats, `[outputs, inputs]`."""
        return self._integers() * self.scales[:, None]

    def _positions(self) -> Tensor | None:
        return None if self.gaps is None else from_gaps(self.gaps, self._grid, len(self.values), f"{self._name}.gaps")

    def _integers(self) -> Tensor:
        positions = self._positions()
        return self.values if positions is None else self._grid.to_dense(self.values, positions.to(self.values.device))

    def extra_repr(self) -> str:
        density = "" if self.gaps is None else f", density={len(self.values) / self._grid.size:.3g}"
        return f"{self._grid.out_features} x {self._grid.in_features}{density}"


class Int8Embedding(Int8Layer, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        values, scales = self._buffers["values"], self._buffers["scales"]
        assert values is not None
        assert scales is not None
        if values.is_cpu and input.is_cpu and scales.dtype == torch.float32 and cpu.is_usable():
            return inference.look_up(values, scales, input)
        return F.embedding(input, values) * F.embedding(input, scales[:, None])


class Int8Linear(Int8Layer, nn.Linear):  # type: ignore[override]
    """`outliers` are inputs that stay in floating point, with `outlier_weights` of `[those inputs, outputs]`."""

    outliers: Tensor | None
    outlier_weights: Tensor
    _kernel: tuple[object, Any] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1:] != (self.in_features,):
            raise InputError(f"the layer takes {self.in_features} features, and the input's shape is {[*input.shape]}")
        x = input.detach().float() if input.requires_grad or input.dtype != torch.float32 else input
        if (outliers := self._buffers["outliers"]) is None:
            y = self._product(x)
        else:
            y = self._product(x.index_fill(-1, outliers, 0))
            for column, weights in zip(x[..., outliers].split(1, -1), self.outlier_weights, strict=True):
                y.addcmul_(column, weights)  # one by one, since a matrix product's rounding depends on its rows
        if input.requires_grad and torch.is_grad_enabled():  # the gradient is that of the layer without rounding
            through = F.linear(input.float(), self.dense_weight().float())
            y = y + (through - through.detach())
        return y if input.dtype == torch.float32 else y.to(input.dtype)

    def kernel(self) -> Any:
        """The native form of the layer, made anew whenever its tensors have changed."""
        tensors = self._buffers["values"], self._buffers["scales"], self._buffers["gaps"], self._parameters["bias"]
        stamp = inference.stamp(tensors)
        if self._kernel is None or self._kernel[0] != stamp:
            self._kernel = stamp, inference.linear(self._grid, self.values, self._positions(), self.scales, self.bias)
        return self._kernel[1]

    def _product(self, x: Tensor) -> Tensor:
        if x.is_cpu and cpu.is_usable():
            return inference.multiply(self.kernel(), x, self.out_features)
        return inference.multiply_plainly(x, self._integers(), self.scales, self.bias)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kernel": None}


def require_floats(model: nn.Module, action: str) -> None:
    if any(isinstance(module, Int8Layer) for module in model.modules()):
        raise InputError(f"{action} cannot take int8 layers; use regrow.save, or the model that was quantised")
