"""What training asks of an optimiser, be it built in or a user's."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor


class Optimizer(Protocol):
    """Updates the parameters that one process holds, which it knows by name, to the same bits on every layout."""

    def step(self, gradients: Mapping[str, Tensor], step: int, lr: float) -> None:
        """Update the parameters that have a gradient, which is fp32 (float64 for float64 weights) and is used up."""

    def per_weight(self, name: str) -> dict[str, Tensor]:
        """A parameter's live state that has its shape. Empty before its first update, or if it is not held."""

    def on_device(self, names: Iterable[str]) -> AbstractContextManager[None]:
        """Have the state of these parameters on their device, if it is offloaded."""

    def start_grown(self, name: str, grown: Tensor) -> None:
        """These rows of a parameter are new weights, and their state has been set to 0."""

    def resize(self, name: str, kept: Tensor) -> None:
        """Keep only these rows of a parameter's state, as the parameter already has."""

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """The live state of each parameter that has any."""

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]], *, resumed: bool = True) -> None:
        """Copy the state of the parameters held here. Unless `resumed`, another optimiser may have saved it."""
