"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor


class MovingAverage:
    """It starts as the weights of the first update, as PyTorch's `AveragedModel` does, and is kept in at least fp32.

    `weights` are named as in a state dict, so a tied one has several names, and a single average.
    """

    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self.averages: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def update(self) -> None:
        for weight in dict.fromkeys(self._weights.values()):
            if (average := self.averages.get(weight)) is None:
                self.averages[weight] = _wide_copy(weight)
            else:
                average.lerp_(weight.to(average.dtype), 1 - self._decay)

    def applied(self) -> AbstractContextManager[None]:
        """The model has the averages as its weights while this lasts."""
        return with_values({weight: average.to(weight.dtype) for weight, average in self.averages.items()})

    def state_dict(self) -> dict[str, Tensor]:
        return {name: self.averages[weight] for name, weight in self._weights.items() if weight in self.averages}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        saved = {weight: name for name, weight in self._weights.items() if name in state}
        self.averages = {weight: _wide_copy(weight).copy_(state[name]) for weight, name in saved.items()}


@contextmanager
def with_values(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Each key has its value as its data while this lasts. Nothing is copied."""
    own = {tensor: tensor.data for tensor in values}
    try:
        for tensor, data in values.items():
            tensor.data = data
        yield
    finally:
        for tensor, data in own.items():
            tensor.data = data


def _wide_copy(weight: Tensor) -> Tensor:
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
