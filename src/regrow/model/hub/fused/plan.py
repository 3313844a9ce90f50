"""One model's fused form. It is made only if the structure is known, and kept only if it gives the model's outputs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.extras import library
from regrow.base.seeding import generator_at
from regrow.model.hub.fused.cache import is_plain, memory_for, publish
from regrow.model.hub.fused.families import Family, Inputs
from regrow.model.hub.fused.stack import Padding, Stack
from regrow.sparse.int8 import Int8Linear
from regrow.sparse.layer import SparseLayer

_KNOWN_CODE = ("torch.nn.modules.", "transformers.", "regrow.sparse.")
_OFF_BY_DEFAULT = ("output_attentions", "output_hidden_states", "interpolate_pos_encoding")
_TRIAL_TOKENS = 6
# Relative errors. In int8, the last bit of one float can round an integer the other way, and that spreads.
_FLOAT_ERROR, _INT8_LAYER_ERROR, _INT8_MODEL_ERROR = 1e-3, 0.05, 0.3


class Plan:
    """Raises if the model has no fused form. The message says why."""

    def __init__(self, model: Any, family: Family) -> None:
        self.model, self.family, layers = model, family, family.layers(model)
        _require_known(model, layers, family.decodes)
        self.stack = Stack(family, layers)
        self.arguments = [*inspect.signature(type(model).forward).parameters][1:]
        self.cache_name = "cache" if "cache" in self.arguments else "past_key_values"
        self.known = {*family.takes, "use_cache", "return_dict"}
        self.known |= {self.cache_name, "cache_position"} if family.decodes else set()
        self.output: Callable[..., Any] = dict
        with torch.no_grad():
            self._check(layers)

    def __call__(self, args: Sequence[Any], kwargs: Inputs) -> Any:
        """The model's output, or None if only its own `forward` knows what to do with these arguments."""
        model, family, config = self.model, self.family, self.model.config
        inputs = dict(zip(self.arguments, args, strict=False), **kwargs) if args else dict(kwargs)
        if not inputs.get("return_dict", True) or not config.return_dict:
            return None
        others = ((name, value) for name, value in inputs.items() if name not in self.known and value is not None)
        if not all(name in _OFF_BY_DEFAULT and value is False for name, value in others):
            return None
        main, mask = inputs.get(family.takes[0]), inputs.get("attention_mask")
        if not (isinstance(main, Tensor) and main.is_cpu and main.ndim in (2, 4) and main.numel()):
            return None
        if config.output_hidden_states or config.output_attentions or not _agrees(config, family.decodes):
            return None
        if family.decodes:
            return self._decode(inputs, main, mask)
        if not _marks_tokens(mask, main.shape) or (x := family.embed(model, inputs)).requires_grad:
            return None
        return self.output(**family.finish(model, self.stack(x, self._padding(main, mask))))

    def _decode(self, inputs: dict[str, Any], tokens: Tensor, mask: Any) -> Any:
        model, family, (samples, length) = self.model, self.family, tokens.shape
        cache, positions, keeps = inputs.get(self.cache_name), inputs.get("position_ids"), inputs.get("use_cache")
        keeps = model.config.use_cache if keeps is None else keeps
        if cache is not None and not (keeps and is_plain(cache, self.stack.depth)):
            return None
        past = 0 if cache is None else cache.get_seq_length()
        if not _marks_tokens(mask, (samples, past + length)):
            return None
        if positions is None:
            positions = inputs["position_ids"] = torch.arange(past, past + length, device="cpu")[None]
        elif positions.ndim != 2 or (mask is None and length > 1 and (positions.diff() != 1).any()):
            return None  # transformers takes those for several texts in a row, and keeps them apart

        if (x := family.embed(model, inputs)).requires_grad:
            return None
        if cache is None and keeps:
            cache = library("transformers").DynamicCache(config=model.config)
        memory = memory_for(cache, self.stack, samples, past, length) if keeps else None
        hidden = self.stack(x, self._padding(tokens, mask), self._turns(x, positions), memory, past)
        if memory is not None:
            publish(cache, memory, past + length)
        return self.output(**family.finish(model, hidden), **{self.cache_name: cache})

    def _padding(self, tokens: Tensor, mask: Tensor | None) -> Padding | None:
        """Only the pad token is skipped. The output of any other that is masked may be wanted, as it is in ColBERT."""
        if mask is None or mask.all():
            return None
        pad = getattr(self.model.config, "pad_token_id", None)
        return Padding(mask.bool(), tokens == (-1 if pad is None else pad))

    def _turns(self, x: Tensor, positions: Tensor) -> Sequence[Tensor] | None:
        rotary = self.model._modules.get("rotary_emb")
        return rotary and rotary(x, positions)

    def _check(self, layers: Sequence[nn.Module]) -> None:
        """Each layer on the same input as its fused form, and then the whole model."""
        model, family, generator = self.model, self.family, generator_at("fusing")
        if family.takes[0] == "pixel_values":
            patches = model.embeddings.patch_embeddings
            main = torch.randn(1, patches.num_channels, *patches.image_size, generator=generator)
        else:
            length = min(_TRIAL_TOKENS, max(model.config.max_position_embeddings - 2, 1))
            main = torch.randint(model.config.vocab_size, (1, length), generator=generator)
        mask = {"attention_mask": torch.ones_like(main)} if "attention_mask" in family.takes else {}
        expected = type(model).forward(model, main, **mask)
        self.output = type(expected)
        is_int8 = any(isinstance(module, Int8Linear) for module in model.modules())

        x = torch.randn(1, _TRIAL_TOKENS, expected[0].shape[-1], generator=generator, dtype=torch.float32)
        turns = self._turns(x, torch.arange(_TRIAL_TOKENS)[None])
        keywords: dict[str, Any] = {"position_embeddings": turns} if turns else {}
        if family.decodes:
            keywords["attention_mask"] = x.new_full((1, 1, _TRIAL_TOKENS, _TRIAL_TOKENS), -torch.inf).triu(1)
        for layer in layers:
            fused, own = Stack(family, [layer])(x, None, turns), layer(x, **keywords)
            _require_close(fused - x, own - x, _INT8_LAYER_ERROR if is_int8 else _FLOAT_ERROR)
        found = self((main,), mask)
        if found is None or found.keys() != expected.keys():
            raise ValueError("its config asks for outputs that the fused form does not give")
        _require_close(found[0], expected[0], _INT8_MODEL_ERROR if is_int8 else _FLOAT_ERROR)
        for module in model.modules():
            if isinstance(module, SparseLayer):
                module._planned = None  # only this check needed it


def _require_known(model: Any, layers: Sequence[nn.Module], causal: bool) -> None:
    """A short trial would miss a window, and code of the user's may do anything on another input."""
    config = model.config
    if any(getattr(config, name, None) for name in ("add_cross_attention", "sliding_window")):
        raise ValueError("it has cross-attention or a sliding window")
    if not all(_agrees(part, causal) for part in (config, *model.modules())):
        raise ValueError(f"its attention is {'not ' * causal}causal")
    if len(layers) != config.num_hidden_layers:
        raise ValueError("its layers are not those of its config")
    if any(not tensor.is_cpu or tensor.dtype != torch.float32 for tensor in model.parameters()):
        raise ValueError("it is not in fp32 on the CPU")
    outside = {module for child in model.children() if layers[0] not in child.modules() for module in child.modules()}
    for module in {*model.modules()} - {model}:
        code = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        code += [] if module in outside else [type(module)]
        if "forward" in vars(module) or not all(
            str(getattr(f, "__module__", "")).startswith(_KNOWN_CODE) for f in code
        ):
            raise ValueError(f"a {type(module).__name__} in it has hooks or code of its own")


def _agrees(part: object, causal: bool) -> bool:
    return vars(part).get("is_causal", causal) == causal


def _marks_tokens(mask: Any, shape: Sequence[int]) -> bool:
    return mask is None or (isinstance(mask, Tensor) and mask.is_cpu and mask.shape == shape)


def _require_close(found: Tensor, expected: Tensor, error: float) -> None:
    if not (found - expected).norm() <= error * expected.norm():
        raise ValueError("the fused form gives other outputs")
