"""The kernels in the place of PyTorch's functions, for a layer whose structure we do not know."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regrow.model.kernels.activation import activate
from regrow.model.kernels.attention import attend
from regrow.model.kernels.native import takes
from regrow.model.kernels.residual import drop


def native_functions(x: Tensor) -> AbstractContextManager[object]:
    """Replaces attention, dropout and GELU while a layer runs on `x`. A call that a kernel does not cover is left."""
    return _NativeFunctions() if takes(x) else nullcontext()


class _NativeFunctions(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, replacement = kwargs or {}, _REPLACEMENTS.get(func)
        result = replacement(*args, **kwargs) if replacement else None
        return func(*args, **kwargs) if result is None else result


def _dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor | None:
    return drop(input, p) if training and 0 < p < 1 and not inplace and input.ndim and takes(input) else None


def _gelu(input: Tensor, approximate: str = "none") -> Tensor | None:
    return activate(input, "gelu_tanh" if approximate == "tanh" else "gelu") if takes(input) else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not (all(map(takes, (query, key, value))) and query.ndim == 4 and dropout_p < 1):
        return None
    batch, heads, tokens, features = query.shape
    if not key.shape == value.shape == (batch, key.shape[1] if enable_gqa else heads, tokens, features):
        return None
    masks = {(rows, 1, queries, tokens) for rows in (1, batch) for queries in (1, tokens)}
    if attn_mask is not None and not (attn_mask.dtype == torch.bool and attn_mask.shape in masks):
        return None
    inputs = (each.transpose(1, 2) for each in (query, key, value))
    visible = None if attn_mask is None else attn_mask[:, 0]
    return attend(*inputs, causal=is_causal, visible=visible, dropout=dropout_p, scale=scale).transpose(1, 2)


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    F.dropout: _dropout,
    F.gelu: _gelu,
    F.scaled_dot_product_attention: _attention,
}
