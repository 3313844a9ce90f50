"""Which layers of a pretrained transformers model were drawn at random, and where that is allowed.

A random head may be trained, but not scored or used to predict. Random layers in the body are always refused.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from regrow.base.deferred import settle
from regrow.base.errors import InputError
from regrow.base.wording import listed


def new_head(model: Any, missing: Collection[str], mismatched: Mapping[str, Sequence[int]], label: str) -> list[str]:
    """The layers of the keys that the weights lack or have in another shape. Any in the model's body is refused."""
    state = model.state_dict()
    if key := min((key for key in mismatched if _is_in_body(model, key)), default=None):
        raise InputError(
            f"{label} has {key} in shape {list(mismatched[key])}, and the `model` section makes it "
            f"{list(state[key].shape)}; leave the sizes of a pretrained model as they are"
        )
    drawn = sorted(key for key in (*missing, *mismatched) if state[key].is_floating_point())  # counters are not drawn
    if body := _layers_of([key for key in drawn if _is_in_body(model, key)]):
        raise InputError(
            f"{label} has no weights for {listed(body)}, which would be random; give weights that were saved from a "
            f"whole {model.config.model_type} model, and add no layers in the `model` section"
        )
    return _layers_of(drawn)


def redraw_classifier(model: Any, architectures: Sequence[str] | None) -> set[str]:
    """A classifier of two classes may have the name and the shape of a span head. If so, draw it and give its keys."""
    classified = any(name.endswith("Classification") for name in architectures or ())
    if not (classified and "QuestionAnswering" in type(model).__name__):
        return set()
    *_, (name, head) = (each for each in model.named_modules() if isinstance(each[1], nn.Linear))
    settle(head.parameters())
    head.reset_parameters()
    return {f"{name}.weight"}


@contextmanager
def without_load_report() -> Iterator[None]:
    """For making a model whose weights a checkpoint replaces next: transformers would call its head newly drawn."""

    def is_news(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _is_in_body(model: Any, key: str) -> bool:
    """The pooler counts as part of the head, since only a head reads it and many models are saved without it."""
    child = key.partition(".")[0]
    if model.base_model is model:  # as in T5, which holds its encoder and its head side by side
        return not isinstance(getattr(model, child), nn.Linear)
    return child == model.base_model_prefix and "pooler" not in key


def _layers_of(keys: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(key.rpartition(".")[0] or key for key in keys))
