"""Whether a model was trained to decline, which it learns from questions without an answer, as in SQuAD 2.0."""

import io
import re
from typing import Any

import yaml

from regrow.data.formats.text import decoded
from regrow.model.hub.origin import Origin, untrained_layers

VERSION_2 = "squad-2.0"
"""An empty file in the checkpoints of a model that declines."""

CONFIG_FIELD = "version_2_with_negative"  # what transformers' own scripts call it
_CARD_METADATA = re.compile(r"\s*---(.*?)\n---", re.DOTALL)
_SQUAD_2 = re.compile(r"squad[\W_]*v?2")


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
    """Those that a model card says the model was trained on, without their owners."""
    with decoded(io.BufferedReader(io.BytesIO(card)), "README.md", errors="replace") as stream:
        metadata = _CARD_METADATA.match(stream.read())
    try:
        names = yaml.safe_load(metadata[1] if metadata else "")["datasets"]
    except (yaml.YAMLError, TypeError, KeyError):
        return set()
    return {str(name).rpartition("/")[2].lower() for name in (names if isinstance(names, list) else [names])}
