"""Putting modules and micro-batches on a device."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.deferred import present, tensors_of
from regrow.base.numbers import CPU
from regrow.base.pytree import map_tensors
from regrow.base.serialization import standard_format


def move(tensors: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """Move tensors in place, so that all who hold one follow, and return those that were elsewhere."""
    moved = [tensor for tensor in tensors if tensor.device != device]
    memories = [(tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride()) for tensor in moved]
    copies: dict[Hashable, Tensor] = {}
    for tensor, memory in zip(moved, memories, strict=True):
        if memory not in copies:
            copies[memory] = tensor.data.to(device)
        tensor.data = copies[memory]
    return moved


@contextmanager
def visiting(module: nn.Module, device: torch.device, staying: Collection[Tensor]) -> Iterator[None]:
    """Have a module loaded and on the device for a while, so that one process can try a model that it cannot hold."""
    with present(tensors := tensors_of(module)):
        guests = move((tensor for tensor in tensors if tensor not in staying), device)
        try:
            yield
        finally:
            move(guests, CPU)


def host_embeddings(model: nn.Module, device: torch.device) -> dict[Tensor, str]:
    """Have embeddings look rows up on the host and send only those. Returns their tables, which must stay there.

    A table that another module shares, such as an output layer, is needed whole on the device, and is left out.
    """
    holders = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    tables: dict[Tensor, str] = {}
    for name, module in model.named_modules() if device != CPU else ():
        if type(module).forward is nn.Embedding.forward and holders[module.weight] == 1:
            module.register_forward_pre_hook(lambda _, *given: map_tensors(Tensor.cpu, given), with_kwargs=True)
            module.register_forward_hook(lambda _, __, rows: rows.to(device))
            tables[module.weight] = f"{name}.weight"
    return tables


class Feeder:
    """Copies data to a GPU through pinned memory, on a stream of its own.

    The host runs ahead of the GPU, so a micro-batch is copied while earlier ones are being computed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._stream = None if device == CPU else self._api.Stream(device)

    def __call__(self, value: Any) -> Any:
        if self._stream is None:
            return value
        value = map_tensors(self._copy, value)
        self._api.current_stream(self._device).wait_stream(self._stream)
        return value

    def _copy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:  # a sparse tensor cannot be lent to another stream
            return tensor.to(self._device)
        # Pinning keeps the strides, so it would raise on an expanded tensor, and pin all the gaps in a slice.
        pinned = tensor.contiguous(memory_format=standard_format(tensor)).pin_memory()
        with self._api.stream(self._stream):
            copy = pinned.to(self._device, non_blocking=True)
        copy.record_stream(self._api.current_stream(self._device))  # or the next copy could take it while it is read
        return copy
