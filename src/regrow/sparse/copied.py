"""The pattern of a copied layer, which must outlast a moving average of all the model's buffers."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class SavedPlain(Tensor):
    """A tensor whose copies and pickles are ordinary ones."""

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            data = Tensor.detach(self)
        return nn.Parameter(data, self.requires_grad) if isinstance(self, nn.Parameter) else data

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


class CopiedPositions(SavedPlain):
    """Positions that ignore an average of themselves. In floats, `0.99 * p + 0.01 * p` often truncates to `p - 1`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def detach(self) -> Tensor:
        return super().detach().as_subclass(CopiedPositions)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        return self if other.is_floating_point() else super().copy_(other, non_blocking)


def protect(positions: Tensor) -> None:
    if type(positions) is Tensor:
        positions.__class__ = CopiedPositions
