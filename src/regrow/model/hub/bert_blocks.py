"""BERT, RoBERTa and DistilBERT as a chain of blocks: the embeddings, then each layer. A task adds its own head."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from regrow.model.hub.encoder_layer import parts_of, run_encoder_layer
from regrow.model.kernels.activation import kind_of
from regrow.model.kernels.functions import native_functions
from regrow.model.kernels.native import can_fuse

_STACKS = {
    "bert": "encoder.layer",
    "roberta": "encoder.layer",
    "xlm-roberta": "encoder.layer",
    "distilbert": "transformer.layer",
}


class Encoded(NamedTuple):
    """What passes from block to block."""

    hidden: Tensor
    """`[rows, length, hidden_size]`."""
    visible: Tensor | None
    """Which keys each query sees, as booleans that broadcast to `[rows, 1, length, length]`. None if all."""
    rest: dict[str, Any]
    """The inputs that the encoder has no use for, carried along for the head."""


class Embeddings(nn.Module):
    """Takes the model's own keywords. As there, `attention_mask` marks the real tokens, or is a whole 4-D mask."""

    def __init__(self, embeddings: nn.Module) -> None:
        super().__init__()
        self.embeddings = embeddings

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        **rest: Any,
    ) -> Encoded:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}  # DistilBERT takes none
        hidden = self.embeddings(input_ids=input_ids, position_ids=position_ids, **segments)
        if attention_mask is None:
            return Encoded(hidden, None, rest)
        visible = attention_mask.bool()
        return Encoded(hidden, visible[:, None, None] if visible.ndim == 2 else visible, rest)


class Layer(nn.Module):
    """On a CPU the native kernels run it. With `skips_padding` its mask marks tokens, and is not a whole 4-D one."""

    def __init__(self, layer: nn.Module, *, skips_padding: bool) -> None:
        super().__init__()
        self.layer, self.skips_padding = layer, skips_padding
        self.activation = kind_of(parts_of(layer).activation)

    def forward(self, value: Encoded) -> Encoded:
        hidden, visible = value.hidden, value.visible
        if self.activation and can_fuse(self.layer, hidden) and (visible is None or visible.shape[1] == 1):
            parts, visible = parts_of(self.layer), None if visible is None else visible[:, 0]
            hidden = run_encoder_layer(parts, self.activation, hidden, visible, skips_padding=self.skips_padding)
        else:
            with native_functions(hidden):
                hidden = self.layer(hidden, visible)
        return value._replace(hidden=hidden)


def has_blocks(model: Any) -> bool:
    """Whether `encoder_blocks` fits it. Any other model runs as one block."""
    return model.config.model_type in _STACKS and not getattr(model.config, "is_decoder", False)


def is_bert(model: Any) -> bool:
    return has_blocks(model) and model.config.model_type == "bert"


def encoder_blocks(model: Any, *, skips_padding: bool = False) -> dict[str, nn.Module]:
    model.set_attn_implementation("sdpa")  # the one that reads a mask of booleans
    bert = model.base_model
    stack = bert.get_submodule(_STACKS[model.config.model_type])
    layers = {f"layer{index}": Layer(layer, skips_padding=skips_padding) for index, layer in enumerate(stack)}
    return {"embeddings": Embeddings(bert.embeddings), **layers}


def real_rows(output: Encoded) -> Tensor:
    """`[tokens, hidden_size]`: what a block gives for the tokens that are no padding."""
    return output.hidden.flatten(0, 1) if output.visible is None else output.hidden[output.visible[:, 0].any(1)]


def each_text(inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """The rows of a micro-batch, each without the padding at its end."""
    mask = inputs["attention_mask"]
    ends = (mask.shape[1] - mask.flip(1).argmax(1)).tolist()
    return [{name: part[row : row + 1, :end] for name, part in inputs.items()} for row, end in enumerate(ends)]
