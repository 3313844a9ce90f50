"""The native form of a model's layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regrow.model.hub.fused.families import Family, Parts
from regrow.model.kernels.activation import kind_of
from regrow.sparse.conversion import has_sparse_form, shape_of, weight_of
from regrow.sparse.int8 import Int8Linear
from regrow.sparse.kernels import cpu, inference
from regrow.sparse.kernels.cpu import as_array
from regrow.sparse.linear import SparseLinear
from regrow.sparse.pattern import Grid


class Padding(NamedTuple):
    visible: Tensor
    """Which tokens are attended to, the past ones too."""
    skippable: Tensor
    """Which of the new ones need no output of their own, if they are not visible."""


class Stack:
    """Raises `ValueError` for layers that the kernels cannot take."""

    def __init__(self, family: Family, layers: Sequence[Any]) -> None:
        parts = [family.parts(layer) for layer in layers]
        [(width, heads, self.key_heads, self.head_size, activation)] = {_sizes(each) for each in parts}
        self.depth, native = len(parts), cpu.native()
        sizes, kind = (width, heads, self.key_heads, self.head_size), getattr(native.Activation, activation)
        self._native = native.Stack(*sizes, family.norms_first, kind, family.decodes, cpu.variant())
        for each in parts:
            matrices = (layer and _linear(layer) for layer in (each.mix, each.gate, each.up, each.down))
            self._native.add([*map(_linear, each.projections)], *matrices, *map(_norm, each.norms), each.scale)

    def __call__(
        self,
        x: Tensor,
        padding: Padding | None = None,
        turns: Sequence[Tensor] | None = None,
        cache: Tensor | None = None,
        past: int = 0,
    ) -> Tensor:
        """`turns` are the cosines and sines of rotary positions."""
        y = x.new_empty(x.shape)
        cosines, sines = (each.expand(len(x), -1, -1) for each in turns) if turns else (None, None)
        arrays = map(as_array, (x, y, *(padding or (None, None)), cosines, sines, cache))
        self._native.run(*arrays, past, torch.get_num_threads())
        return y


def _sizes(parts: Parts) -> tuple[int, int, int, int, str]:
    width, queries = _shape(parts.mix)
    keys = (sum(_shape(layer)[0] for layer in parts.projections) - queries) // 2
    return width, queries // parts.head_size, keys // parts.head_size, parts.head_size, _kind_of(parts.activation)


def _shape(layer: nn.Module) -> torch.Size:
    if not (type(layer) in (Int8Linear, SparseLinear) or has_sparse_form(layer)):
        raise ValueError(f"a {type(layer).__name__} stands where a linear layer was")
    return shape_of(layer)


def _kind_of(activation: Any) -> str:
    if (kind := kind_of(activation)) is None:
        raise ValueError(f"there is no kernel for the activation {activation}")
    return kind


def _linear(layer: Any) -> Any:
    if type(layer) is Int8Linear and layer.outliers is None:
        return layer.kernel()
    if type(layer) is SparseLinear:
        return inference.linear(layer._grid, layer.values, layer.positions, None, layer.bias)
    if isinstance(layer, Int8Linear):
        raise ValueError("a layer keeps some inputs in floating point")
    return inference.linear(Grid.of(_shape(layer), 1), weight_of(layer), None, None, layer.bias)


def _norm(norm: Any) -> Any:
    centred = type(norm) is nn.LayerNorm
    weight, bias = norm.weight.detach(), norm.bias.detach() if centred and norm.bias is not None else None
    epsilon = norm.eps if centred else norm.variance_epsilon
    return cpu.native().Norm(as_array(weight), as_array(bias), epsilon, centred)
