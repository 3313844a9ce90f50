"""Causal self-attention with rotary positions, and the key-value cache that generation uses."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROTARY_BASE = 10_000


class KeyValueCache:
    """One layer's keys and values for the tokens so far. It takes a prompt first, then one token at a time."""

    def __init__(self, capacity: int) -> None:
        self.length = 0
        self._capacity = capacity

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add `[batch, heads, tokens, features]` of each, and return all that are held."""
        batch, heads, tokens, features = keys.shape
        if self.length == 0:
            self._held = keys.new_empty(2, batch, heads, self._capacity, features)
        start, self.length = self.length, self.length + tokens
        self._held[0, :, :, start : self.length] = keys
        self._held[1, :, :, start : self.length] = values
        return self._held[0, :, :, : self.length], self._held[1, :, :, : self.length]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int, *, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.context = context
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        batch, tokens, width = x.shape
        start, features = cache.length if cache else 0, width // self.heads
        fused = self.qkv(x).view(batch, tokens, 3, self.heads, features)
        if torch.compiler.is_compiling() and cache is None:
            parts = _split_and_rotate_plainly(fused)
        else:
            parts = _SplitAndRotate.apply(fused, self.turns(start, x))
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        if cache:
            keys, values = cache.extend(keys, values)
        # There is no dropout on the attention weights: on a CPU it would take PyTorch off its fused kernel.
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=start == 0)
        return self.out(mixed.transpose(1, 2).reshape(batch, tokens, width))

    def turns(self, start: int, x: Tensor) -> Tensor:
        """The rotations of the tokens of `x`, of which the first has this position."""
        _, tokens, width = x.shape
        return _turns(max(self.context, tokens), width // self.heads, x.device)[start : start + tokens]


@lru_cache(maxsize=8)
def _turns(positions: int, features: int, device: torch.device) -> Tensor:
    """Each position's unit complex number for each pair of features. A buffer would be cast along with the weights."""
    angles = _angles(positions, features, torch.float64)
    return torch.polar(torch.ones_like(angles), angles).to(device, torch.complex64)


def _angles(positions: int, features: int, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    rates = _ROTARY_BASE ** -(torch.arange(0, features, 2, dtype=dtype, device=device) / features)
    return torch.arange(positions, dtype=dtype, device=device)[:, None, None] * rates


def _split_and_rotate_plainly(fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`_SplitAndRotate` for a traced graph, which has no complex numbers and must serve any number of tokens."""
    angles = _angles(fused.shape[1], fused.shape[-1], torch.float32, fused.device)
    cos, sin = angles.cos(), angles.sin()

    def rotated(x: Tensor) -> Tensor:
        real, imaginary = x[..., 0::2], x[..., 1::2]
        return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2).to(x.dtype)

    queries, keys, values = fused.unbind(2)
    return rotated(queries), rotated(keys), values


class _SplitAndRotate(torch.autograd.Function):
    """Splits `[batch, tokens, 3, heads, features]` into queries, keys and values, and rotates the first two.

    Autograd would rotate the gradients back and then copy them together. Here one pass does both.
    """

    @staticmethod
    def forward(ctx: Any, fused: Tensor, turns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.turns = turns
        queries, keys, values = fused.unbind(2)
        return (
            _rotate(queries, turns, out=fused.new_empty(queries.shape)),
            _rotate(keys, turns, out=fused.new_empty(keys.shape)),
            values,
        )

    @staticmethod
    def backward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, None]:
        fused = values.new_empty(*values.shape[:2], 3, *values.shape[2:])
        back = ctx.turns.conj_physical()
        _rotate(queries, back, out=fused[:, :, 0])
        _rotate(keys, back, out=fused[:, :, 1])
        fused[:, :, 2] = values
        return fused, None


def _rotate(x: Tensor, turns: Tensor, out: Tensor) -> Tensor:
    if x.stride(-1) != 1:  # as the gradient of the keys is, where attention has no fused kernel
        x = x.contiguous()
    if x.dtype.itemsize == 2:  # there is no 16-bit complex arithmetic
        wide = x.float()
        return out.copy_(_rotate(wide, turns, out=wide))
    torch.mul(_as_complex(x), turns, out=_as_complex(out))
    return out


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))
