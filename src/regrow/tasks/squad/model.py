"""A transformers model that marks where an answer starts and ends, and may have learnt to decline, as in SQuAD 2.0."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml
from torch import Tensor, nn

from regrow.model.hub.bert import ANSWERING
from regrow.model.hub.bert_blocks import Encoded, encoder_blocks, has_blocks
from regrow.model.hub.origin import Origin, untrained_layers
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.encoder import trained_encoder

Logits = Mapping[str, Tensor]
SIDES = ("start_logits", "end_logits")
VERSION_2 = "squad-2.0"
"""An empty file in the checkpoints of a model that declines."""
CONFIG_FIELD = "version_2_with_negative"  # what transformers' own scripts call it
_CARD_METADATA = re.compile(r"\s*---(.*?)[\r\n]---", re.DOTALL)
_SQUAD_2 = re.compile(r"squad[\W_]*v?2")


class SpanHead(nn.Module):
    def __init__(self, outputs: nn.Module) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, value: Encoded) -> Logits:
        return dict(zip(SIDES, self.outputs(value.hidden).unbind(-1), strict=True))


def blocks_of(model: Any) -> dict[str, nn.Module] | None:
    if not has_blocks(model):
        return None
    drops = model.config.model_type == "distilbert"
    head = SpanHead(nn.Sequential(model.dropout, model.qa_outputs) if drops else model.qa_outputs)
    return encoder_blocks(model) | {"head": head}


def trained_model(checkpoint: Checkpoint, config: object) -> nn.Module:
    """Its config says whether it declines, so that it answers in the same way once it is exported."""
    model = trained_encoder(ANSWERING, checkpoint, config)
    setattr(model.config, CONFIG_FIELD, VERSION_2 in checkpoint.files)
    return model


def trained_to_decline(model: Any, origin: Origin | None) -> bool | None:
    """What the model's checkpoint, its config.json or its model card says. None if none of them does."""
    if origin is None or untrained_layers(model):
        return False
    if origin.place is None:
        return VERSION_2 in origin.files
    names = _data_sets_in(origin.read("README.md") or b"")
    if any(map(_SQUAD_2.search, names)):
        return True
    return getattr(model.config, CONFIG_FIELD, False if names == {"squad"} else None)


def _data_sets_in(card: bytes) -> set[str]:
    """The data sets that a model card says the model was trained on, without the `owner/` before their names."""
    metadata = _CARD_METADATA.match(card.decode(json.detect_encoding(card), "replace"))
    try:
        names = yaml.safe_load(metadata[1] if metadata else "")["datasets"]
    except (yaml.YAMLError, TypeError, KeyError):
        return set()
    return {str(name).rpartition("/")[2].lower() for name in (names if isinstance(names, list) else [names])}
