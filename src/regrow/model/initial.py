"""Initial weights for `defer_weights`, each drawn on its own."""

import math

from torch import Tensor, nn

from regrow.base.deferred import Initializer


def initializer_of(model: nn.Module, *, embedding_std: float = 1) -> Initializer:
    """What PyTorch's linear layers, convolutions, embeddings and norms start with."""
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in model.state_dict()}
    # Taken now, since a layer that becomes sparse no longer has its weight.
    fans = {
        name: math.prod(owner.weight.shape[1:])
        for name, owner in owners.items()
        if isinstance(owner, nn.Linear | nn.Conv2d)
    }
    tables = {name for name, owner in owners.items() if isinstance(owner, nn.Embedding)}

    def initialize(name: str, tensor: Tensor) -> None:
        if name in fans:
            bound = 1 / math.sqrt(fans[name])
            tensor.uniform_(-bound, bound)
        elif name in tables:
            tensor.normal_(std=embedding_std)
        else:
            tensor.fill_(name.endswith(("weight", "running_var")))

    return initialize
