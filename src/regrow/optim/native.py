"""Adam's step on a CPU for what is stored in 16 bits, in one pass over memory."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from regrow.config.optimizer import OptimizerSection
from regrow.optim.algorithms import Step
from regrow.sparse.kernels import cpu
from regrow.sparse.kernels.cpu import native

_KEYS = "weight", "exp_avg", "exp_avg_sq"


def has_kernel(section: OptimizerSection, gradient: Tensor) -> bool:
    fits = section.name in ("adam", "adamw") and gradient.is_cpu and gradient.dtype == torch.float32
    return fits and cpu.variant() is not None


def adam(
    section: OptimizerSection, step: Step, gradient: Tensor, stored: Mapping[str, Tensor], noise: Mapping[str, Tensor]
) -> None:
    """Update these vectors in place. One that has `noise` is rounded at random, and any other to nearest."""
    beta1, beta2 = section.betas
    native().adam(
        cpu.as_array(gradient),
        [cpu.as_array(stored[key].detach()) for key in _KEYS],
        *(cpu.as_array(noise[key].view(torch.float32) if key in noise else None) for key in _KEYS),
        coupled_decay=step.coupled_decay + step.l2,
        shrink=1 - step.lr * step.decoupled_decay,
        betas=(beta1, beta2),
        rate=step.lr / (1 - beta1**step.number),
        root_scale=1 / math.sqrt(1 - beta2**step.number),
        epsilon=section.eps,
        variant=cpu.variant(),
        threads=torch.get_num_threads(),
    )
    torch.autograd.graph.increment_version(stored["weight"])
