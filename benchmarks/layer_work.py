"""What the benchmarks of one layer time, and what they compare first."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from regrow import SparseConv2d, SparseLinear

BLOCKS = [1, 4, 8, 16]
FORMATS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}


def forward_backward(layer: nn.Module, x: Tensor, grad: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: torch.autograd.grad(layer(x), (x, *layer.parameters()), grad)


def output_and_gradients(layer: nn.Module, x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, *layer.parameters()), grad)


def beside_dense(
    layer: SparseLinear | SparseConv2d, dense: Callable[..., Tensor], x: Tensor, grad: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """The output and each gradient, beside that of `dense`, which takes the input, the weight and the bias."""
    y = dense(x, layer.dense_weight(), layer.bias)
    expected = y, *torch.autograd.grad(y, (x, *layer.parameters()), grad)
    return list(zip(output_and_gradients(layer, x, grad), expected, strict=True))
