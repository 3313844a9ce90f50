"""Clipping by the norm over the whole model, in pieces that processes can exchange."""

import math
from collections.abc import Mapping

from torch import Tensor

from regrow.optim.vectors import norm


def gradient_norms(gradients: Mapping[str, Tensor]) -> dict[str, float]:
    """Each gradient's norm, which is not finite if any of its entries is not."""
    return {name: norm(gradient) for name, gradient in gradients.items()}


def total_norm(norms: Mapping[str, float]) -> float:
    """The norm over all parameters, taken in name order so that it does not matter which process had which."""
    return math.hypot(*(norms[name] for name in sorted(norms)))


def clip_factor(total: float, clip_norm: float | None) -> float:
    """What to multiply every gradient by, as in `torch.nn.utils.clip_grad_norm_`."""
    return 1.0 if clip_norm is None else min(1.0, clip_norm / (total + 1e-6))
