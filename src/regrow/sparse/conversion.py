"""Which dense layers can become sparse, and turning one into a `SparseLinear` where it stands."""

from collections import defaultdict
from typing import cast

import torch
from torch import Tensor, nn

from regrow.sparse.linear import SparseLinear
from regrow.sparse.pattern import Grid


def module_names(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module with all the names that it has in the model, the one that `named_modules` gives first."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return dict(names)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _conv1d_class(module) is not None


def is_transposed(module: nn.Module) -> bool:
    """Whether a linear layer's dense weight is stored as `[in, out]`, as in GPT-2's `Conv1D`."""
    return module._transposed if isinstance(module, SparseLinear) else _conv1d_class(module) is not None


def matrix_of(module: nn.Module) -> Tensor:
    """A dense linear layer's weight, as `[out, in]`."""
    weight = cast(Tensor, module.weight).detach()
    return weight.T if is_transposed(module) else weight


def obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """For each layer with a weight matrix that cannot become sparse, why not."""
    holders = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders[_identity(parameter)].add(module)

    found: dict[nn.Module, str] = {}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            found[module] = found[module.out_proj] = "nn.MultiheadAttention reads its projections' weights directly"
        elif isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase | nn.RNNCellBase | nn.Bilinear):
            found[module] = "only linear layers can be sparse"
        elif module in found or not is_linear(module):
            continue
        elif (weight := module._parameters.get("weight")) is None or "bias" not in module._parameters:
            found[module] = "the weight or bias is computed, by a parametrisation or a hook"
        elif getattr(module.forward, "__func__", None) is not (_conv1d_class(module) or nn.Linear).forward:
            found[module] = "a forward of its own would be lost"
        elif nn.parameter.is_lazy(weight) or not weight.numel():
            found[module] = "the weight has no size yet"
        elif type(weight) is not nn.Parameter or not weight.is_floating_point():
            found[module] = "the weight is not a plain floating-point tensor"
        elif len(holders[_identity(weight)]) > 1:
            found[module] = "the weight is tied to another module's"
    return found


def convert(module: nn.Module, grid: Grid, positions: Tensor, values: Tensor, fresh_bias: Tensor | None) -> None:
    """Make a linear layer a `SparseLinear`. One on the meta device comes to the CPU, and takes `fresh_bias`.

    The object stays, and changes its class. So it keeps its hooks and its mode, it may be the model itself, and every
    reference to it holds, whether or not the model knows of it.
    """
    transposed = is_transposed(module)
    weight = module._parameters.pop("values" if isinstance(module, SparseLinear) else "weight")
    assert weight is not None
    bias = module._parameters.pop("bias")
    device = torch.device("cpu") if weight.is_meta else weight.device
    if bias is not None and bias.is_meta and fresh_bias is not None:
        bias = nn.Parameter(fresh_bias.to(device, bias.dtype), bias.requires_grad)
    if not isinstance(module, SparseLinear):
        module.__class__ = SparseLinear
    layer = cast(SparseLinear, module)
    layer._hold(grid, positions.to(device), nn.Parameter(values.to(device, weight.dtype), weight.requires_grad), bias)
    layer._transposed = transposed


def keep_inputs_padded(model: nn.Module) -> None:
    """Stop `nn.TransformerEncoder` from making nested tensors for sparse layers. It looks only at its first layer."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(isinstance(m, SparseLinear) for m in module.modules()):
            module.use_nested_tensor = False


def _conv1d_class(module: nn.Module) -> type[nn.Module] | None:
    """The `Conv1D` of transformers, if this is one. It is told by name, since importing that package takes seconds."""
    bases = type(module).__mro__
    return next((cls for cls in bases if cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")), None)


def _identity(parameter: Tensor) -> int:
    """Equal for parameters that are tied, be they one object or two on the same memory."""
    if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
        return parameter.data_ptr() or id(parameter)
    return id(parameter)
