"""When the native kernels can serve, and what their calls share."""

import logging
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrow.model.blocks import is_hooked
from regrow.sparse.kernels import cpu


def takes(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cpu and cpu.is_usable() and x.dtype in cpu.DTYPES


def can_fuse(layer: nn.Module, x: Tensor) -> bool:
    """Whether the kernels can stand in for the layer on this input. They would pass over a hook."""
    if not takes(x):
        return False
    modules = list(layer.modules())
    if any(map(is_hooked, modules)):
        if layer.training and torch.is_grad_enabled():
            _warn_of_hooks()
        return False
    return all(map(_has_a_kernel, modules))


@cache
def _warn_of_hooks() -> None:
    logging.getLogger("regrow").warning(
        "A transformer layer has a hook, so it runs unfused, which is slower and changes the run's bits. They stay the "
        "same on every layout and resume only if every process adds the hook, in on_start."
    )


def _has_a_kernel(module: nn.Module) -> bool:
    return not isinstance(module, nn.Dropout) or module.p < 1


def where() -> tuple[str | None, int]:
    """The last two arguments of every kernel: the variant and the threads."""
    return cpu.variant(), torch.get_num_threads()


class Dropout(NamedTuple):
    """The kernels work the mask out from the seed, so backward needs no more than this."""

    share: float = 0.0
    seed: int = 0

    @classmethod
    def draw(cls, share: float) -> "Dropout":
        """From PyTorch's generator, so whatever seeds or restores that does the same for the mask."""
        return cls(share, int(torch.randint(2**62, (), device="cpu"))) if share else cls()


def share_of(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
