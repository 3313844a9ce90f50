"""Counting the arithmetic that some code does, and the memory that it keeps for backward."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*?(_backward)?")


class FlopMeter(TorchDispatchMode):
    """Counts matrix products and convolutions by PyTorch's formulas, and sparse layers and attention by our own.

    `FlopCounterMode` also tracks modules, with hooks that some models' backward cannot bear. PyTorch has no formula for
    attention on the CPU, and that of 2.11 raises where queries share their keys' heads.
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
        if attention := _ATTENTION.fullmatch(operation.__name__):
            products, (queries, keys) = (4, args[1:3]) if attention[2] else (2, args[:2])
            self.flops += 2 * products * queries.numel() * keys.shape[-2]
        elif operation in flop_registry:
            self.flops += flop_registry[operation](*args, **(kwargs or {}), out_val=result)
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
