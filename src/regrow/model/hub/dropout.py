"""Dropout from random bits in bulk. On a CPU, PyTorch's own would take a third of a sparse BERT's step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_LEVELS = 2**16


def quick_dropout(layer: nn.Module, x: Tensor) -> AbstractContextManager[object]:
    """Replaces dropout, within attention too, while a BERT layer trains on `x`. A GPU's is quick already."""
    return _QuickDropout() if layer.training and x.is_cpu and not torch.compiler.is_compiling() else nullcontext()


class _QuickDropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and _fits_levels(kwargs["p"]):
            return _drop(args[0], kwargs["p"])
        if func is F.scaled_dot_product_attention and _fits_levels(kwargs.get("dropout_p", 0)):
            options = {name: value for name, value in kwargs.items() if value is not None and value is not False}
            if len(args) == 3 and options.keys() <= {"dropout_p", "attn_mask", "scale"}:
                return _attend(*args, **options)
        return func(*args, **kwargs)


def drop(x: Tensor, share: float) -> Tensor:
    """`F.dropout` in training."""
    return _drop(x, share) if _fits_levels(share) else F.dropout(x, share)


def attend(*heads: Tensor, dropout_p: float, attn_mask: Tensor | None) -> Tensor:
    """`F.scaled_dot_product_attention` with a mask of booleans."""
    attention: Callable[..., Tensor] = _attend if _fits_levels(dropout_p) else F.scaled_dot_product_attention
    return attention(*heads, dropout_p=dropout_p, attn_mask=attn_mask)


def _fits_levels(share: float) -> bool:
    """Whether 16 random bits give both the dropped share and the kept share to within 1%."""
    return min(share, 1 - share) * _LEVELS >= 50


def _drop(x: Tensor, share: float) -> Tensor:
    """The bits follow from PyTorch's generator, so whatever seeds or restores that does the same for them."""
    bits = np.random.PCG64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
    levels = torch.from_numpy(bits.view(np.int16))[: x.numel()].view(x.shape)
    dropped = round(share * _LEVELS)
    factors = levels.float().ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped))
    return x * factors.to(x.dtype)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    dropout_p: float,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """In at least fp32, as PyTorch's is with dropout. The mask is of booleans; a query that sees no key gets zeros."""
    wide = torch.promote_types(queries.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        scores = queries.to(wide) * (queries.shape[-1] ** -0.5 if scale is None else scale) @ keys.to(wide).mT
        if attn_mask is not None:
            scores += ~attn_mask * torch.finfo(torch.float32).min
        mixed = (_drop(scores.softmax(-1), dropout_p) @ values.to(wide)).to(queries.dtype)
    return mixed if attn_mask is None else mixed * attn_mask.any(-1, keepdim=True)
