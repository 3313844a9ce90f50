"""transformers' causal language models as a chain of blocks: the embedding, each layer, and the head."""

import inspect
from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regrow.base.deferred import on_demand
from regrow.base.errors import InputError
from regrow.base.seeding import generator_at, keeping_generators, seed_torch
from regrow.model.blocks import evaluating, keeping_modes
from regrow.model.hub.decoder_layer import fused_forward
from regrow.model.hub.origin import quietly, transformers
from regrow.model.kernels.functions import native_functions
from regrow.model.kernels.native import can_fuse
from regrow.model.logits import Logits, WholeLogits, logits_of

CAUSAL = "AutoModelForCausalLM"
_TRIAL_TOKENS = 8


class Cut(StrEnum):
    """The ways to run a model, from the finest to the one that fits any."""

    LAYERS = "layers"
    """A block for each layer, as in GPT-2, Llama and Qwen."""
    BODY = "body"
    """One block, which leaves the output layer's product to the loss."""
    WHOLE = "whole"
    """One block, which gives all the logits."""


class Hidden(NamedTuple):
    """What passes from block to block."""

    states: Tensor
    """`[rows, length, width]`."""
    keywords: dict[str, Any]
    """What each layer takes besides, such as the rotary positions."""


class Embedding(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        body = model.base_model
        self.tokens = model.get_input_embeddings()
        self.positions, self.rotary = getattr(body, "wpe", None), getattr(body, "rotary_emb", None)
        self.dropout = getattr(body, "drop", nn.Identity())

    def forward(self, tokens: Tensor) -> Hidden:
        states = self.tokens(tokens)
        places = torch.arange(tokens.shape[1], device=states.device)[None]
        if self.positions is not None:
            states = states + self.positions(places)
        keywords = {} if self.rotary is None else {"position_embeddings": self.rotary(states, places)}
        return Hidden(self.dropout(states), keywords)


class Layer(nn.Module):
    """Without a mask, transformers' attention lets each token see all those before it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, value: Hidden) -> Hidden:
        return value._replace(states=self.layer(value.states, **value.keywords))


class NativeLayer(Layer):
    """The same to rounding, and quicker on a CPU. A known family's is fused, and others get the native functions."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.fused = fused_forward(layer)

    def forward(self, value: Hidden) -> Hidden:
        if self.fused and can_fuse(self.layer, value.states):
            return value._replace(states=self.fused(self.layer, value.states, **value.keywords))
        with native_functions(value.states):
            return super().forward(value)


class Head(nn.Module):
    def __init__(self, model: Any, chunks: int | None) -> None:
        super().__init__()
        body = model.base_model
        self.norm = body.ln_f if hasattr(body, "ln_f") else body.norm
        self.output, self.chunks = model.get_output_embeddings(), chunks

    def forward(self, value: Hidden) -> Logits:
        return logits_of(self.norm(value.states), self.output, self.chunks)


class Body(nn.Module):
    def __init__(self, model: Any, chunks: int | None) -> None:
        super().__init__()
        self.body, self.output, self.chunks = model.base_model, model.get_output_embeddings(), chunks

    def forward(self, tokens: Tensor) -> Logits:
        return logits_of(self.body(tokens, use_cache=False).last_hidden_state, self.output, self.chunks)


class Whole(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> WholeLogits:
        return WholeLogits(self.model(tokens, use_cache=False).logits)


def causal_blocks(
    model: Any, cut: Cut, chunks: int | None = None, wrap: type[Layer] = NativeLayer
) -> dict[str, nn.Module]:
    """The chain from `[rows, length]` tokens to their logits."""
    if cut is not Cut.LAYERS:
        return {"model": Body(model, chunks) if cut is Cut.BODY else Whole(model)}
    [stack] = (child for child in model.base_model.children() if isinstance(child, nn.ModuleList))
    layers = {f"layer{index}": wrap(layer) for index, layer in enumerate(stack)}
    return {"embedding": Embedding(model), **layers, "head": Head(model, chunks)}


def finest_cut(model: Any) -> Cut:
    """The first whose blocks give just the model's logits on a short text, with the same dropout."""
    tokens = _trial_tokens(model)

    def logits_with(cut: Cut) -> Tensor:
        seed_torch("cut")
        logits: Logits = nn.Sequential(*causal_blocks(model, cut, wrap=Layer).values())(tokens)
        if isinstance(logits, WholeLogits):
            return logits.values
        return F.linear(logits.features, logits.weight, logits.bias)

    def matches(cut: Cut) -> bool:
        try:
            return logits_with(cut).equal(expected)
        except Exception:  # a model of another structure may fail in any way
            return False

    with keeping_generators(), keeping_modes(model), torch.no_grad(), quietly(), on_demand(model):
        model.train()
        expected = logits_with(Cut.WHOLE)
        return next(filter(matches, (Cut.LAYERS, Cut.BODY)), Cut.WHOLE)


def sees_whole_context(config: Any, context: int) -> bool:
    """Whether no layer's attention has a shorter window, which `Cut.LAYERS` would not apply."""
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size"))
    return all(window >= context for window in windows if window)


def require_causal_kind(config: Any, label: str) -> None:
    """transformers would also put a head for the next token on BERT, or on BART's decoder alone."""
    fills_in = type(config) in transformers().MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if getattr(config, "is_encoder_decoder", False):
        kind = "a sequence-to-sequence model"
    elif fills_in:
        kind = "an encoder"
    elif type(config) not in transformers().MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = "no language model"
    else:
        return
    raise InputError(f"{label} is {kind} ({config.model_type}); give a causal model, such as GPT-2, Llama or Qwen")


def require_no_look_ahead(model: Any, label: str) -> None:
    """A model that sees later tokens would copy its targets from them."""
    tokens = _trial_tokens(model)
    tokens[1, :-1] = tokens[0, :-1]
    tokens[1, -1] = (tokens[0, -1] + 1) % model.get_input_embeddings().num_embeddings
    with evaluating(model, ()), quietly(), on_demand(model):
        first, second = Whole(model)(tokens).values[:, :-1]
    if (first - second).norm() > 1e-3 * first.norm():
        raise InputError(f"{label} attends to later tokens too; give a causal model, such as GPT-2, Llama or Qwen")


def cached_reader(model: Any) -> Callable[[list[int]], Tensor]:
    """A function from a growing text to the logits of its next token. The model's cache holds what it has read."""
    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    *_, last = model.parameters()  # the first may be an embedding that stays on the host
    cache: dict[str, Any] = {}
    cached = 0

    @torch.no_grad()
    def read(tokens: list[int]) -> Tensor:
        nonlocal cached
        output = model(torch.tensor([tokens[cached:]], device=last.device), use_cache=True, **cache, **options)
        # The cache's name depends on the model, and is the same in its output as among its keywords.
        cache.update((name, part) for name, part in output.items() if not isinstance(part, Tensor | tuple))
        cached = len(tokens) if cache else 0
        return output.logits[0, -1].cpu()

    return read


def _trial_tokens(model: Any) -> Tensor:
    length = min(_TRIAL_TOKENS, getattr(model.config, "max_position_embeddings", _TRIAL_TOKENS))
    return torch.randint(model.get_input_embeddings().num_embeddings, (2, length), generator=generator_at("cut"))
