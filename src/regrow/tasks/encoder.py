"""The trained model of either BERT task, from a checkpoint alone."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.pytree import map_tensors
from regrow.model.hub.bert import ANSWERING, load_model, load_tokenizer, origin_of
from regrow.model.hub.origin import Origin
from regrow.model.hub.weights import load_weights
from regrow.runs.checkpoint import Checkpoint
from regrow.sparse.stored import restore
from regrow.tasks.squad.declining import record_in_config
from regrow.training.device import place_to_serve

KINDS = {"bert-pretrain": "AutoModelForPreTraining", "squad": ANSWERING}


def trained_model(checkpoint: Checkpoint) -> Any:
    """The transformers model in eval mode and fp32, with its sparse layers. It needs no data and no network."""
    origin = Origin.stored(checkpoint.files)
    if origin is None:
        raise InputError(f"{checkpoint.path} lacks the config of its transformers model; restore it from a copy")
    model = origin.model(KINDS[checkpoint.config["task"]], origin.config())
    restore(model, checkpoint.sparse)
    load_weights(model, checkpoint.model)
    if checkpoint.config["task"] == "squad":
        record_in_config(model.config, checkpoint.files)
    return model.eval()


def model_and_tokenizer(checkpoint: Checkpoint | None, config: Any) -> tuple[Any, Any]:
    """A checkpoint's, or without one those that the config's `model.pretrained` names. It is on its device."""
    origin = origin_of(config.model, checkpoint.files if checkpoint else {})
    tokenizer = load_tokenizer(None, origin)
    model = trained_model(checkpoint) if checkpoint else load_model(KINDS[config.task], config.model, origin, tokenizer)
    place_to_serve(model, config)
    return model.eval(), tokenizer


def run(model: Any, part: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Any:
    """What `part` of a model makes of these keywords, on the host, wherever the model's layers are."""
    *_, last = model.parameters()  # the first may be an embedding that stays on the host
    return map_tensors(Tensor.cpu, part(**{name: tensor.to(last.device) for name, tensor in inputs.items()}))


def longest_input(model: Any) -> int:
    """How many tokens the model has positions for. RoBERTa numbers them from after its padding token."""
    unused = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1) + 1
    return getattr(model.config, "max_position_embeddings", 2**31) - unused
