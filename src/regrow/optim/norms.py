"""Norms of tensors, and clipping by the norm over the whole model, in pieces that processes can exchange."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from regrow.base.numbers import Number, number

_ROW = 16_384


def flat(tensor: Tensor) -> Tensor:
    """The entries in the order of memory: a view, unless the tensor has gaps."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)


def norm(tensor: Tensor) -> Number:
    """The Euclidean norm of fp32 or float64 entries."""
    size = tensor.numel()
    if size < 4 * _ROW or not tensor.is_cpu:
        return number(torch.linalg.vector_norm(tensor))
    # One running sum in fp32 is 0.07% short after 16 million entries, and uses one thread. Rows mend both.
    rows, rest = flat(tensor).tensor_split([size - size % _ROW])
    return math.hypot(*torch.linalg.vector_norm(rows.view(-1, _ROW), dim=1).tolist(), norm(rest))


def gradient_norms(gradients: Mapping[str, Tensor]) -> dict[str, Number]:
    """Each gradient's norm, which is not finite if any of its entries is not."""
    return {name: norm(gradient) for name, gradient in gradients.items()}


def total_norm(norms: Mapping[str, Number]) -> Number:
    """The norm over all parameters, taken in name order so that it does not matter which process had which."""
    ordered: list[Any] = [norms[name] for name in sorted(norms)]
    return norm(torch.stack(ordered)) if ordered and isinstance(ordered[0], Tensor) else math.hypot(*ordered)


def clip_factor(total: Number, clip_norm: float | None) -> Number:
    """What to multiply every gradient by, as in `torch.nn.utils.clip_grad_norm_`."""
    if clip_norm is None:
        return 1.0
    factor = clip_norm / (total + 1e-6)
    return factor.clamp(max=1.0) if isinstance(factor, Tensor) else min(factor, 1.0)
