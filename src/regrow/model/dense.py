"""How a model's dense layers multiply: through which library, and in which type."""

from typing import Any

import torch
from torch import Tensor, nn

from regrow.model.blocks import is_hooked
from regrow.sparse.kernels.dense import onednn_linear, suits_onednn


def linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)` for a matrix."""
    if type(layer) is nn.Linear and suits_onednn(x, layer.weight.T) and not is_hooked(layer):
        return onednn_linear(x, layer.weight, layer.bias)
    return layer(x)


def product_dtype(features: Tensor) -> torch.dtype:
    """The type in which a linear layer would multiply `features` here."""
    device = features.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else features.dtype
