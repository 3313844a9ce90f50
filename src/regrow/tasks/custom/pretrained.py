"""A transformers model for a user's task, loaded as the built-in tasks load theirs."""

import os
from typing import Any

from regrow.base.deferred import on_request
from regrow.base.errors import InputError
from regrow.model.hub.origin import Origin, transformers


def defer_pretrained(name: str | os.PathLike[str], auto_class: str, **changes: Any) -> Any:
    """A transformers model in fp32, of which each process of a run reads only its own part.

    Call it in the function that makes the task. Outside a run it reads all weights at once. No code that comes with the
    model is run, and a head that its weights lack is drawn.

    Args:
        name: A hub name, a folder with safetensors weights, or a run of such a model.
        auto_class: The name of one of transformers' auto classes, such as `AutoModelForCausalLM`.
        changes: Fields of the model's config to set.
    """
    if not (isinstance(auto_class, str) and auto_class.startswith("AutoModel") and hasattr(transformers(), auto_class)):
        raise InputError(f"auto_class is {auto_class!r}; give the name of one, such as 'AutoModelForCausalLM'")
    origin = Origin.named(os.fspath(name), "the model")
    with on_request():
        return origin.model(auto_class, origin.config(**changes))
