"""Stochastic rounding from fp32 to 16 bits: up or down, with the odds that make the mean exact.

Drawing fresh random bits for every weight would cost more than the optimiser's own arithmetic. Instead the noise is a
window on a fixed ring that holds every level equally often, in shuffled order, and only the window's start is drawn.
Each entry's noise is then exactly uniform, and independent from one draw to the next.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from regrow.base.seeding import derive_seed, generator_at

WINDOW = 1 << 18
"""The most entries that one draw serves."""

_EXPONENT_BITS = 0x7F80_0000
_FP16 = torch.finfo(torch.float16)


def round_into(stored: Tensor, exact: Tensor, draw: int) -> None:
    """Write a vector of at most `WINDOW` fp32 entries into a bf16 or fp16 one. `exact` is used up."""
    stored.copy_(_on_grid(stored.dtype, exact, noise_for(stored, exact.numel(), draw)))


def draws_for(length: int, start: int, *address: int | str) -> list[int]:
    """A draw for each `WINDOW` of so many entries, which begin at `start` in the tensor that `address` names."""
    return [derive_seed(*address, offset) for offset in range(start, start + length, WINDOW)]


def round_each(stored: Tensor, exact: Tensor, draws: Sequence[int]) -> None:
    """`round_into` on each `WINDOW` of a vector, which suits a CPU's cache."""
    for offset, draw in zip(range(0, len(stored), WINDOW), draws, strict=True):
        round_into(piece_of(stored, offset, WINDOW), piece_of(exact, offset, WINDOW).float(), draw)


def piece_of(vector: Tensor, start: int, length: int) -> Tensor:
    """Most parameters are one piece, and on those a slice costs as much as the arithmetic."""
    return vector if vector.numel() <= length else vector[start : start + length]


def round_together(stored: list[Tensor], exact: list[Tensor], draws: Sequence[int]) -> None:
    """What `round_into` gives on each `WINDOW` of each vector with the next of the `draws`, in a few operations."""
    lengths = [len(vector) for vector in stored]
    windows = [min(WINDOW, length - start) for length in lengths for start in range(0, length, WINDOW)]
    noise = torch.cat([noise_for(stored[0], length, draw) for length, draw in zip(windows, draws, strict=True)])
    joined = exact[0] if len(exact) == 1 else torch.cat(exact)
    torch._foreach_copy_(stored, _on_grid(stored[0].dtype, joined.float(), noise).split(lengths))


def noise_for(stored: Tensor, length: int, draw: int) -> Tensor:
    start = draw % WINDOW
    return _ring(stored.dtype, stored.device)[start : start + length]


def _on_grid(dtype: torch.dtype, exact: Tensor, noise: Tensor) -> Tensor:
    return _on_bf16_grid(exact, noise) if dtype == torch.bfloat16 else _on_fp16_grid(exact, noise)


@cache
def _ring(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Noise for the bits that the format drops, laid out twice so that a window never has to wrap."""
    levels = torch.randperm(WINDOW, dtype=torch.int32, generator=generator_at("rounding")).repeat(2).to(device)
    return levels % 2**16 if dtype == torch.bfloat16 else (levels % 2**13).float() / 2**13


def _on_bf16_grid(exact: Tensor, noise: Tensor) -> Tensor:
    """bf16 is the upper half of fp32, so noise in the lower half carries into it with just the right odds."""
    exact.nan_to_num_(math.nan, math.inf, -math.inf)  # a NaN with a full payload would be carried into a number
    exact.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
    return exact


def _on_fp16_grid(exact: Tensor, noise: Tensor) -> Tensor:
    """Count in units of fp16's spacing, which stops shrinking at its subnormals, so no fixed bits can be dropped."""
    power_of_two = (exact.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    spacing = power_of_two.clamp_(_FP16.smallest_normal, 2**15).mul_(_FP16.eps)
    return exact.div_(spacing).add_(noise).floor_().mul_(spacing)
