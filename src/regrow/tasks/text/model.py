"""A transformers classifier: its classes, whether its pretrained head is kept, and its chain of blocks."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from regrow.base.deferred import settle
from regrow.base.errors import InputError
from regrow.base.wording import listed
from regrow.model.hub.bert import load_model
from regrow.model.hub.bert_blocks import Encoded, encoder_blocks, has_blocks
from regrow.model.hub.origin import Origin, untrained_layers
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.encoder import trained_encoder
from regrow.tasks.text.columns import Example
from regrow.tasks.text.config import TextConfig
from regrow.tasks.text.data import digest_of
from regrow.tasks.text.labels import Labels

CLASSIFYING = "AutoModelForSequenceClassification"
Output = Mapping[str, Tensor]

log = logging.getLogger("regrow")


class Head(nn.Module):
    """Layers that are run in turn, on the first token's vector or on all."""

    def __init__(self, *layers: nn.Module, first_only: bool = False) -> None:
        super().__init__()
        self.layers, self.first_only = nn.Sequential(*layers), first_only

    def forward(self, value: Encoded) -> Output:
        return {"logits": self.layers(value.hidden[:, 0] if self.first_only else value.hidden)}


def blocks_of(model: Any) -> dict[str, nn.Module] | None:
    if not has_blocks(model):
        return None
    if model.config.model_type == "bert":
        head = Head(model.bert.pooler, model.dropout, model.classifier)
    elif model.config.model_type == "distilbert":
        head = Head(model.pre_classifier, nn.ReLU(), model.dropout, model.classifier, first_only=True)
    else:
        head = Head(model.classifier)
    return encoder_blocks(model, skips_padding=True) | {"head": head}


def model_for(examples: Sequence[Example], config: TextConfig, origin: Origin | None, tokenizer: Any) -> Any:
    """A classifier for these examples.

    Beside the classes, its config notes `texts_per_input`, a digest of the data as `trained_on`, and as
    `labels_are_numbers` whether the data gives the classes of a pretrained head by their numbers.
    """
    pretrained = origin.config() if origin else None
    theirs = Labels.of_model(pretrained) if _is_classifier(pretrained) else None
    digest = digest_of(examples)
    is_same_data = getattr(pretrained, "trained_on", None) == digest
    is_meant = is_same_data or config.model.keep_head or not config.data.path
    own = Labels.of_data(examples, config.data.problem or (theirs.problem if theirs and is_meant else None))
    kept = None
    if theirs and theirs.problem == own.problem and config.model.keep_head is not False:
        by_name = {*theirs.names} == {*own.names} and not theirs.are_nameless
        fits = own.problem == "regression" or theirs.index_of().keys() >= {*own.names}
        kept = theirs if by_name or (is_meant and fits) else None
    if config.model.keep_head and not kept:
        has = f"the classes {listed(theirs.names)}" if theirs else "no classifier"
        raise InputError(
            f"model.pretrained has {has}, and the data has {listed(own.names)}; "
            "give the model's classes by name or by number from 0, or leave out model.keep_head"
        )
    labels = kept or own
    if len(labels.names) < {"classes": 2}.get(labels.problem, 1):
        found = f"only the class {labels.names[0]!r}" if labels.names else "no labels"
        raise InputError(f"{examples[0].path} has {found}; give the right column as data.label_key")
    notes = {
        "texts_per_input": len(examples[0].texts),
        "trained_on": digest,
        "labels_are_numbers": not {*own.names} <= {*labels.names},
    }
    model = load_model(CLASSIFYING, config.model, origin, tokenizer, config.sparsity, **labels.config_fields, **notes)
    if origin and not kept:
        _draw_classifier(model, origin)
    return model


def trained_model(checkpoint: Checkpoint, config: object) -> nn.Module:
    return trained_encoder(CLASSIFYING, checkpoint, config)


def _is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in getattr(config, "architectures", None) or ())


def _draw_classifier(model: Any, origin: Origin) -> None:
    """One for other classes may have the same shape, and then it was loaded."""
    *_, (name, layer) = (each for each in model.named_modules() if isinstance(each[1], nn.Linear))
    if name not in untrained_layers(model):
        log.info(
            "The classes of %s are not known to be the data's, so %s is new; see model.keep_head.", origin.label, name
        )
        settle(layer.parameters())
        nn.init.normal_(layer.weight, std=getattr(model.config, "initializer_range", 0.02))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        model._untrained_layers = (*untrained_layers(model), name)
