"""The trained module that a checkpoint holds."""

from collections.abc import Callable

from torch import nn

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.jobs.building import task_of
from regrow.jobs.recipes import stored_config
from regrow.runs.checkpoint import Checkpoint
from regrow.sparse.stored import restore


def trained_module(checkpoint: Checkpoint, *, trust_code: bool = False) -> nn.Module:
    """In eval mode, with its sparse layers. A built-in task's needs no data, no network and no trust.

    A user's own model can only come from their function, which is run, whatever data it reads.
    """
    built_in = _BUILT_IN.get(str(checkpoint.config.get("task")))
    with keeping_generators():
        return built_in(checkpoint) if built_in else _from_task(checkpoint, trust_code)


def _from_task(checkpoint: Checkpoint, trust_code: bool) -> nn.Module:
    config = stored_config(checkpoint.config, trust_code=trust_code)
    # Building a task sets the process's threads to the run's, which only a run needs.
    config = config.model_copy(update={"compute": config.compute.model_copy(update={"threads": None})})
    model = task_of(config, checkpoint.files).model
    restore(model, checkpoint.sparse)
    try:
        model.load_state_dict(checkpoint.model)
    except RuntimeError as error:
        raise InputError(f"{checkpoint.path} does not fit the model that {config.task} makes now: {error}") from None
    return model.eval()


def _bert(checkpoint: Checkpoint) -> nn.Module:
    from regrow.tasks.bert.trained import trained_model

    return trained_model(checkpoint)


def _language(checkpoint: Checkpoint) -> nn.Module:
    from regrow.tasks.language.config import TransformerSection
    from regrow.tasks.language.generation import trained_model

    vocab_size = len(checkpoint.model["embedding.tokens.weight"])
    section = TransformerSection(**checkpoint.config["model"])
    return trained_model(section, vocab_size, checkpoint.model, checkpoint.sparse).float()


_BUILT_IN: dict[str, Callable[[Checkpoint], nn.Module]] = {
    "language": _language,
    "bert-pretrain": _bert,
    "squad": _bert,
}
