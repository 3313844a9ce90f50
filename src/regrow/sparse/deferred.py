"""Sparse layers whose patterns and values are made only when a process needs them."""

import math
import tempfile
import weakref
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from regrow.base.deferred import Make, defer, placeholder
from regrow.base.errors import RunError
from regrow.sparse.conversion import convert
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pattern import Grid


def stored_weights(layer: Any) -> Tensor:
    """The parameter that holds a dense or a sparse layer's weights."""
    return layer.values if isinstance(layer, SparseLayer) else layer.weight


def convert_later(module: Any, name: str, grid: Grid, count: int, make: Make) -> None:
    """As `convert`, for the `count` positions and values that `make()` will give."""
    values = placeholder([count, *grid.block_shape], stored_weights(module).dtype)
    convert(module, name, grid, placeholder([count], grid.index_dtype), values, None)
    defer_layer(module, make)


def defer_layer(layer: SparseLayer, make: Make) -> None:
    """The kernels' form of the pattern is freed together with it."""
    defer([layer.positions, layer.values], make, partial(setattr, layer, "_planned", None))


class Scratch:
    """An unnamed temporary file, for tensors that take too long to compute again."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, *tensors: Tensor) -> Make:
        """Write them, and return the function that reads them back."""
        start = self._file.seek(0, 2)
        try:
            self._file.writelines(_bytes_of(tensor.contiguous()) for tensor in tensors)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"cannot keep the pruned layers in {tempfile.gettempdir()} ({error.strerror}); "
                "free some space there, or name another folder in TMPDIR"
            ) from None
        return partial(self._read, start, [(tensor.shape, tensor.dtype) for tensor in tensors])

    def _read(self, start: int, forms: list[tuple[torch.Size, torch.dtype]]) -> list[Tensor]:
        file: Any = self._file
        file.seek(start)
        tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in forms]
        for tensor in tensors:
            file.readinto(_bytes_of(tensor))
        return tensors


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(math.prod(tensor.shape)).view(torch.uint8).numpy().data
