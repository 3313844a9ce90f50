"""What a precision mode means for a model, its inputs and its forward pass."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from regrow.base.deferred import drop, is_absent
from regrow.base.numbers import CPU
from regrow.config.precision import PrecisionSection

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The x86 and Arm extensions that compute in each format, as `torch.cpu.get_capabilities` names them.
_ARITHMETIC = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith")}


@dataclass(frozen=True)
class Precision:
    """The dtype that weights are stored in, and the one that layers compute in, and where they do."""

    weights: torch.dtype
    compute: torch.dtype
    device: torch.device = CPU

    @classmethod
    def of(cls, section: PrecisionSection, device: torch.device = CPU) -> Self:
        name, _, mixed = section.mode.partition("-")
        return cls(weights=torch.float32 if mixed else DTYPES[name], compute=DTYPES[name], device=device)

    def cast_model(self, model: nn.Module) -> None:
        """Convert floating-point parameters and buffers in place. Ties hold, and `fp32` leaves float64 alone."""
        sharing: dict[Hashable, list[Tensor]] = {}
        dtypes: dict[Hashable, torch.dtype] = {}
        for tensor, needs_fp32 in _floating_tensors(model):
            if tensor.dtype == torch.float64 and self.compute == torch.float32:
                continue
            memory: Hashable = (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride())
            sharing.setdefault(memory, []).append(tensor)
            dtypes[memory] = torch.float32 if needs_fp32 else self.weights
        for memory, tensors in sharing.items():
            if is_absent(tensors[0]):
                drop(tensors, dtypes[memory])
                continue
            converted = tensors[0].data.to(dtypes[memory])
            for tensor in tensors:
                tensor.data = converted

    def cast_input(self, tensor: Tensor) -> Tensor:
        """An input as the cast model takes it. Integers, and everything in `fp32`, stay as they are."""
        return tensor.to(self.weights) if self.compute != torch.float32 and tensor.is_floating_point() else tensor

    def autocast(self) -> AbstractContextManager[object]:
        """The context for a forward pass."""
        return nullcontext() if self.compute == self.weights else torch.autocast(self.device.type, self.compute)

    def notice(self) -> str | None:
        """What to tell someone who may expect 16 bits to be faster on a processor where they cannot be."""
        for name, extensions in _ARITHMETIC.items() if self.device == CPU else ():
            if self.compute == DTYPES[name] and not any(map(torch.cpu.get_capabilities().get, extensions)):
                return f"This processor has no {name} arithmetic, so 16-bit will save memory but not time."
        return None


def _floating_tensors(model: nn.Module) -> Iterator[tuple[Tensor, bool]]:
    """Each floating-point parameter and buffer, and whether it must be fp32 even in a 16-bit model."""
    for module in model.modules():
        # Running statistics stall in 16 bits, and the CPU kernel wants the gain and bias in the statistics' dtype.
        keeps_statistics = isinstance(module, nn.modules.batchnorm._NormBase)
        # Rounded rotary frequencies would turn far positions by the wrong angle. These models expect them in fp32.
        from_hub = type(module).__module__.startswith("transformers")
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.is_floating_point():
                yield tensor, keeps_statistics or (from_hub and name.endswith("inv_freq"))
