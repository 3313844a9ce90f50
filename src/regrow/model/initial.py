"""Initial weights that can be drawn without the rest of the model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from regrow.base.deferred import Initializer, defer, is_deferring


def initializer_of(model: nn.Module, *, embedding_std: float) -> Initializer:
    """For `defer_weights`: what PyTorch's linear layers and layer norms start with."""
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in model.state_dict()}
    fans = {name: owner.in_features for name, owner in owners.items() if isinstance(owner, nn.Linear)}
    tables = {name for name, owner in owners.items() if isinstance(owner, nn.Embedding)}

    def initialize(name: str, tensor: Tensor) -> None:
        if name in fans:
            bound = 1 / math.sqrt(fans[name])
            tensor.uniform_(-bound, bound)
        elif name in tables:
            tensor.normal_(std=embedding_std)
        else:
            tensor.fill_(name.endswith("weight"))

    return initialize


def normal_initializer(model: nn.Module, std: float) -> Initializer:
    """For `defer_weights`: what BERT starts with. Matrices are normal, gains 1, and biases and the padding's row 0."""
    tables = ((name, table) for name, table in model.named_modules() if isinstance(table, nn.Embedding))
    padding = {f"{name}.weight": table.padding_idx for name, table in tables}

    def initialize(name: str, tensor: Tensor) -> None:
        tensor.normal_(std=std) if tensor.ndim > 1 else tensor.fill_(not name.endswith("bias"))
        if (row := padding.get(name)) is not None:
            tensor[row] = 0

    return initialize


def redrawable(build: Callable[[], nn.Module]) -> nn.Module:
    """A part of a model that draws its own weights. In a run its matrices are freed, and drawn again when needed."""
    state = torch.get_rng_state()

    def matrices_of(module: nn.Module) -> list[Tensor]:
        return [parameter for parameter in module.parameters() if parameter.ndim > 1]

    def again() -> list[Tensor]:
        with torch.random.fork_rng(devices=()):
            torch.set_rng_state(state)
            return [matrix.detach() for matrix in matrices_of(build())]

    module = build()
    if is_deferring():
        defer(matrices_of(module), again)
    return module
