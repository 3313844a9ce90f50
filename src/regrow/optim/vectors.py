"""A tensor of any shape and strides, seen as one long vector."""

import math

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
    # One running sum in fp32 is 0.07% short after 16 million entries, and uses one thread. Rows fix both.
    rows, rest = flat(tensor).tensor_split([size - size % _ROW])
    return math.hypot(*torch.linalg.vector_norm(rows.view(-1, _ROW), dim=1).tolist(), norm(rest))
