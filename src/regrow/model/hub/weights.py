"""Putting stored weights into a task's model."""

from collections.abc import Mapping

from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.config.sparsity import SparsitySection


def prunes_anew(sparsity: SparsitySection | None) -> bool:
    """Sparse layers of a pretrained model keep their pattern, unless the recipe asks for a density."""
    return bool(sparsity and (sparsity.density or sparsity.layers))


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], hint: str = "restore it from a copy", *, assign: bool = False
) -> None:
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        fault = " ".join(str(error).split("\n")[1].split())
        raise InputError(f"the checkpoint's weights do not fit the model ({fault:.300}); {hint}") from None
