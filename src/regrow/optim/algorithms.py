"""The arithmetic of each optimiser, in place, on tensors of one full-precision dtype and matching strides.

SGD and Adam call the kernels behind `torch.optim`'s `fused=True`, since its public functions take two to four times as
long on small parameters. Its RMSprop rounds otherwise than this one, on which stored runs depend.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from regrow.base.numbers import Number
from regrow.config.optimizer import OptimizerSection
from regrow.optim.norms import norm

Moment = Literal["first_moment", "second_moment"]
Operands = dict[str, list[Tensor]]
"""Parameters that take the same step: lists of one length, under `weight`, `gradient` and each key of their state."""


class Step(NamedTuple):
    """The numbers of one update."""

    number: int
    """How many updates these parameters have had, this one included."""
    lr: float
    coupled_decay: float
    decoupled_decay: float
    l2: float
    trusted: bool


def moments_of(section: OptimizerSection) -> dict[str, Moment]:
    """The per-weight state that an optimiser keeps, under `torch.optim`'s names, and which moment each is."""
    if section.name in ("adam", "adamw", "lamb"):
        return {"exp_avg": "first_moment", "exp_avg_sq": "second_moment"}
    moments: dict[str, Moment] = {"square_avg": "second_moment"} if section.name == "rmsprop" else {}
    if section.momentum:
        moments["momentum_buffer"] = "first_moment"
    return moments


def is_elementwise(section: OptimizerSection) -> bool:
    """Whether a piece of a parameter can be updated without the rest."""
    return section.name not in ("lars", "lamb")


def update(section: OptimizerSection, operands: Operands, step: Step) -> None:
    """Move the weights and their state. The gradients are used up."""
    if step.l2:
        torch._foreach_add_(operands["gradient"], operands["weight"], alpha=step.l2)
    _ALGORITHMS[section.name](section, operands, step)


def _shrink(weights: list[Tensor], step: Step) -> None:
    if step.decoupled_decay:
        torch._foreach_mul_(weights, 1 - step.lr * step.decoupled_decay)


def _sgd(section: OptimizerSection, operands: Operands, step: Step) -> None:
    _shrink(operands["weight"], step)
    torch._fused_sgd_(
        operands["weight"],
        operands["gradient"],
        operands["momentum_buffer"] if section.momentum else [],
        lr=step.lr,
        weight_decay=step.coupled_decay,
        momentum=section.momentum,
        dampening=section.dampening,
        nesterov=section.nesterov,
        is_first_step=step.number == 1 and bool(section.momentum),
        maximize=False,
    )


def _adam(section: OptimizerSection, operands: Operands, step: Step) -> None:
    number = torch.scalar_tensor(step.number, dtype=torch.float32, device=operands["weight"][0].device)
    kernel = torch._fused_adamw_ if step.decoupled_decay else torch._fused_adam_
    kernel(
        operands["weight"],
        operands["gradient"],
        operands["exp_avg"],
        operands["exp_avg_sq"],
        [],
        [number] * len(operands["weight"]),
        lr=step.lr,
        weight_decay=step.decoupled_decay or step.coupled_decay,
        beta1=section.betas[0],
        beta2=section.betas[1],
        eps=section.eps,
        amsgrad=False,
        maximize=False,
    )


def _rmsprop(section: OptimizerSection, operands: Operands, step: Step) -> None:
    _shrink(operands["weight"], step)
    for index, (weight, gradient) in enumerate(zip(operands["weight"], operands["gradient"], strict=True)):
        if step.coupled_decay:
            gradient.add_(weight, alpha=step.coupled_decay)
        mean_square = operands["square_avg"][index].mul_(section.alpha)
        mean_square.addcmul_(gradient, gradient, value=1 - section.alpha)
        direction = gradient.div_(mean_square.sqrt().add_(section.eps))
        if section.momentum:
            direction = operands["momentum_buffer"][index].mul_(section.momentum).add_(direction)
        weight.sub_(direction, alpha=step.lr)


def _lars(section: OptimizerSection, operands: Operands, step: Step) -> None:
    decay = step.coupled_decay
    for weight, gradient in zip(operands["weight"], operands["gradient"], strict=True):
        trust = _trust(weight, gradient, section.eta, decay, section.eps) if step.trusted else 1.0
        gradient.add_(weight, alpha=decay).mul_(trust)
    _sgd(section, operands, step._replace(coupled_decay=0.0))


def _lamb(section: OptimizerSection, operands: Operands, step: Step) -> None:
    beta1, beta2 = section.betas
    correction1, correction2 = (1 - beta**step.number if section.bias_correction else 1.0 for beta in section.betas)
    tensors = (operands[key] for key in ("weight", "gradient", "exp_avg", "exp_avg_sq"))
    for weight, gradient, mean, mean_square in zip(*tensors, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        mean_square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        divisor = torch.div(mean_square, correction2, out=gradient).sqrt_().add_(section.eps).mul_(correction1)
        direction = torch.div(mean, divisor, out=gradient).add_(weight, alpha=step.coupled_decay)
        trust = _trust(weight, direction) if step.trusted else 1.0
        _shrink([weight], step)
        weight.sub_(direction.mul_(step.lr * trust))


def _trust(weight: Tensor, direction: Tensor, eta: float = 1.0, decay: float = 0.0, eps: float = 0.0) -> Number:
    """LARS's ratio, of which LAMB's is a special case. It is 1 where either norm is 0."""
    weight_norm, direction_norm = norm(weight), norm(direction)
    above, below = eta * weight_norm, direction_norm + decay * weight_norm + eps
    defined = (weight_norm != 0) & (direction_norm != 0)
    if isinstance(defined, Tensor):
        return torch.where(defined, above / below, 1.0)
    return above / below if defined else 1.0


_ALGORITHMS: dict[str, Callable[[OptimizerSection, Operands, Step], None]] = {
    "sgd": _sgd,
    "adam": _adam,
    "adamw": _adam,
    "rmsprop": _rmsprop,
    "lars": _lars,
    "lamb": _lamb,
}
