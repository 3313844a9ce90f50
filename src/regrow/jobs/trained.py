"""The trained module that a checkpoint holds."""

from typing import Any

from torch import nn

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.config.schema import Config
from regrow.jobs.building import task_of
from regrow.jobs.recipes import stored_config
from regrow.runs.checkpoint import Checkpoint
from regrow.sparse.stored import restore


def trained_module(checkpoint: Checkpoint, *, trust_code: bool = False) -> nn.Module:
    """In eval mode, with its sparse layers. A built-in task's needs no data, no network and no trust.

    A user's own model can only come from their function, which is run, whatever data it reads.
    """
    build = _BUILT_IN.get(str(checkpoint.config.get("task")), _own)
    # No rule of regrowth is imported here, so only a task's code needs trust.
    config = stored_config(checkpoint.config, trust_code=trust_code or build is not _own)
    with keeping_generators():
        return build(checkpoint, config)


def _own(checkpoint: Checkpoint, config: Config) -> nn.Module:
    # Building a task sets the process's threads to the run's, which only a run needs.
    config = config.model_copy(update={"compute": config.compute.model_copy(update={"threads": None})})
    model = task_of(config, checkpoint.files).model
    restore(model, checkpoint.sparse)
    try:
        model.load_state_dict(checkpoint.model)
    except RuntimeError as error:
        raise InputError(f"{checkpoint.path} does not fit the model that {config.task} makes now: {error}") from None
    return model.eval()


def _image(checkpoint: Checkpoint, config: Any) -> nn.Module:
    from regrow.tasks.image.classifier import trained_classifier

    return trained_classifier(checkpoint, config).model


def _language(checkpoint: Checkpoint, config: Any) -> nn.Module:
    from regrow.tasks.language.generation import trained_model
    from regrow.tasks.language.tokenizer import stored_tokenizer

    tokenizer = stored_tokenizer(checkpoint.files, config.data.vocab_size)
    return trained_model(config.model, tokenizer.size, checkpoint.model, checkpoint.sparse).float()


def _bert(checkpoint: Checkpoint, config: Any) -> nn.Module:
    from regrow.tasks.bert.trained import trained_model

    return trained_model(checkpoint)


_BUILT_IN = {"image": _image, "language": _language, "bert-pretrain": _bert, "squad": _bert}
