"""A transformers model with a head that marks where an answer starts and ends."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from regrow.model.hub.bert import ANSWERING
from regrow.model.hub.bert_blocks import Encoded, encoder_blocks, is_bert
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.encoder import trained_encoder
from regrow.tasks.squad.declining import CONFIG_FIELD, VERSION_2

Logits = Mapping[str, Tensor]
SIDES = ("start_logits", "end_logits")


class SpanHead(nn.Module):
    def __init__(self, outputs: nn.Module) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, value: Encoded) -> Logits:
        return dict(zip(SIDES, self.outputs(value.hidden).unbind(-1), strict=True))


def blocks_of(model: Any) -> dict[str, nn.Module] | None:
    return encoder_blocks(model) | {"head": SpanHead(model.qa_outputs)} if is_bert(model) else None


def trained_model(checkpoint: Checkpoint, config: object) -> nn.Module:
    """Its config says whether it declines, so that it answers in the same way once it is exported."""
    model = trained_encoder(ANSWERING, checkpoint, config)
    setattr(model.config, CONFIG_FIELD, VERSION_2 in checkpoint.files)
    return model
