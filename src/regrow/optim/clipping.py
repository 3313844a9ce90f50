"""Clipping by the norm over the whole model, in pieces that processes can exchange."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from regrow.base.numbers import Number
from regrow.optim.vectors import norm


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
