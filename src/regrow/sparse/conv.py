"""A two-dimensional convolution that stores only its non-zero weights."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.sparse.kernels import Plan
from regrow.sparse.kernels.conv import Geometry, sparse_conv2d
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pattern import BlockSize, Grid, is_whole
from regrow.sparse.recording import recorded

Sizes = int | Sequence[int]


class SparseConv2d(SparseLayer, nn.Conv2d):  # type: ignore[misc, override]
    """`nn.Conv2d` with `density` of its weights, at random positions.

    A block joins neighbouring output channels to neighbouring input channels, at one tap of the kernel.
    """

    groups = 1
    padding_mode = "zeros"
    transposed = False
    output_padding = (0, 0)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        *,
        density: float,
        block: BlockSize = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        grid = Grid(out_channels, in_channels, block, _pair(kernel_size, "kernel_size"))
        super().__init__(grid, density, bias, device, dtype)
        self._slide(stride, padding, dilation)

    @classmethod
    def from_mask(
        cls,
        mask: Tensor,
        weight: Tensor | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        block: BlockSize = 1,
        bias: bool | Tensor | None = True,
    ) -> Self:
        """A layer whose connections are the non-zeros of `mask`, of `nn.Conv2d`'s weight's shape, in whole blocks.

        It copies its weights from the dense `weight`, and its bias from a tensor. What is not given is drawn afresh.
        """
        layer = cls._masked(("out_channels", "in_channels", "height", "width"), mask, weight, block, bias)
        layer._slide(stride, padding, dilation)
        return layer

    def extra_repr(self) -> str:
        window = ", ".join(f"{key}={getattr(self, key)!r}" for key in ("kernel_size", "stride", "padding", "dilation"))
        return f"{self.in_channels}, {self.out_channels}, {window}, {super().extra_repr()}"

    def _hold(self, grid: Grid, positions: Tensor, values: nn.Parameter, bias: nn.Parameter | None) -> None:
        super()._hold(grid, positions, values, bias)
        self.in_channels, self.out_channels, self.kernel_size = grid.in_features, grid.out_features, grid.kernel

    def _slide(self, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> None:
        self.stride, self.dilation = _pair(stride, "stride"), _pair(dilation, "dilation")
        self.padding = padding if isinstance(padding, str) else _pair(padding, "padding", least=0)
        self._geometry()

    def _geometry(self) -> Geometry:
        """Read at every call: it is common to change a trained network's strides and dilations in place."""
        stride, dilation = _pair(self.stride, "stride"), _pair(self.dilation, "dilation")
        if self.padding == "same":
            if stride != (1, 1):
                raise InputError(f"padding is 'same', which needs a stride of 1, not {stride}; give it in pixels")
            tall, wide = (gap * (size - 1) for gap, size in zip(dilation, self.kernel_size, strict=True))
        elif self.padding == "valid":
            tall = wide = 0
        elif isinstance(self.padding, str):
            raise InputError(f"padding is {self.padding!r}; give 'same', 'valid' or a number of pixels")
        else:
            tall, wide = (2 * side for side in _pair(self.padding, "padding", least=0))
        padding = wide // 2, wide - wide // 2, tall // 2, tall - tall // 2
        return Geometry(self.in_channels, self.kernel_size, stride, padding, dilation)

    def _compute(self, input: Tensor, plan: Plan) -> Tensor:
        if input.ndim == 3:
            return self._compute(input[None], plan)[0]
        geometry, values = self._geometry(), self._active_values()
        output = sparse_conv2d(input, values, self.bias, plan, geometry)
        return recorded(output, input, values, self._recorder, geometry)

    def _compute_densely(self, input: Tensor) -> Tensor:
        return nn.functional.conv2d(input, self.dense_weight(), self.bias, self.stride, self.padding, self.dilation)


def _pair(sizes: Sizes, name: str, least: int = 1) -> tuple[int, int]:
    pair = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if len(pair) not in (1, 2) or not all(is_whole(size, least) for size in pair):
        raise InputError(f"{name} is {sizes!r}; give a whole number of at least {least}, or two for height and width")
    return int(pair[0]), int(pair[-1])
