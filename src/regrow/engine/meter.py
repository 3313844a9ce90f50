"""Counting the arithmetic that some code does, and the memory that it keeps for backward."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class FlopMeter(TorchDispatchMode):
    """Counts matrix products, convolutions and attention by PyTorch's formulas, and sparse layers by their own.

    `FlopCounterMode` also tracks modules, with hooks that some models' backward cannot bear, and it has no formula for
    attention on the CPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = func.overloadpacket
        if operation in flop_registry:
            self.flops += flop_registry[operation](*args, **(kwargs or {}), out_val=result)
        elif operation is _ATTENTION:
            self.flops += 4 * args[0].numel() * args[1].shape[-2]
        elif operation is _ATTENTION_BACKWARD:
            self.flops += 8 * args[1].numel() * args[2].shape[-2]
        return result


@contextmanager
def saved_bytes(ignored: Iterable[Tensor]) -> Iterator[dict[int, int]]:
    """The size of each piece of memory that autograd saves inside, by its address, apart from that of `ignored`."""
    known = {tensor.untyped_storage().data_ptr() for tensor in ignored if tensor.layout == torch.strided}
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in known:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes
