"""A causal layer with a norm before each half, as in the built-in language model and GPT-2."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from regrow.model.dense import linear, product_dtype
from regrow.model.kernels.attention import attend
from regrow.model.kernels.linear import feed_forward
from regrow.model.kernels.residual import add, add_norm


class PreNorm(NamedTuple):
    """The layer's modules in the order that they run, and its settings."""

    first_norm: nn.LayerNorm
    qkv: Any
    mix: Any
    mix_dropout: nn.Dropout
    second_norm: nn.LayerNorm
    up: Any
    down: Any
    down_dropout: nn.Dropout
    heads: int
    activation: str

    def __call__(self, x: Tensor, **attention: Any) -> Tensor:
        """Its output for `[batch, tokens, width]`. The keywords are those of `attend`."""
        batch, tokens, width = x.shape
        x, normed = add_norm(x.reshape(-1, width), None, None, self.first_norm, product_dtype(x))
        heads = linear(self.qkv, normed).view(batch, tokens, 3, self.heads, width // self.heads)
        mixed = attend(heads, causal=True, **attention).view(-1, width)
        x, normed = add_norm(x, linear(self.mix, mixed), self.mix_dropout, self.second_norm, normed.dtype)
        fed = feed_forward(self.up, self.activation, self.down, normed)
        return add(x, fed, self.down_dropout).view(batch, tokens, width)
