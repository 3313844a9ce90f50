"""Numbers that may lie on a GPU, where reading one makes the host wait for all the work that it has queued."""

from typing import Any

import torch
from torch import Tensor

from regrow.base.pytree import map_tensors

Number = Tensor | float
CPU = torch.device("cpu")


def number(tensor: Tensor) -> Number:
    """A tensor's one element: as a float where that costs nothing, and otherwise in float64 where it is."""
    return float(tensor.item()) if tensor.is_cpu else tensor.detach().double().reshape(())


def read(pytree: Any) -> Any:
    """The pytree on the host, with floats in place of tensors of no dimensions."""
    return map_tensors(lambda tensor: tensor.cpu() if tensor.ndim else tensor.item(), pytree)
