"""Which dense layers can become sparse, and turning one into a sparse layer where it stands."""

from collections import defaultdict
from typing import cast

import torch
from torch import Tensor, nn

from regrow.sparse.conv import SparseConv2d
from regrow.sparse.layer import SparseLayer
from regrow.sparse.linear import SparseLinear
from regrow.sparse.pattern import Grid


def module_names(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module with all the names that it has in the model, the one that `named_modules` gives first."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return dict(names)


def has_sparse_form(module: nn.Module) -> bool:
    """Whether this is a dense layer of a kind that can become sparse, `obstacles` aside."""
    return _dense_class(module) is not None


def is_transposed(module: nn.Module) -> bool:
    """Whether a layer's dense weight is stored as `[in, out]`, as in GPT-2's `Conv1D`."""
    return module._transposed if isinstance(module, SparseLayer) else _conv1d_class(module) is not None


def weight_of(module: nn.Module) -> Tensor:
    """A dense layer's weight, as `[out, in, *kernel]`."""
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
        elif (kind := _dense_class(module)) is None:
            if isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase | nn.RNNCellBase | nn.Bilinear):
                found[module] = "only linear layers and nn.Conv2d can be sparse"
        elif module in found:
            continue
        elif isinstance(module, nn.Conv2d) and module.groups != 1:
            found[module] = "a sparse convolution has no groups"
        elif isinstance(module, nn.Conv2d) and module.padding_mode != "zeros":
            found[module] = "a sparse convolution pads only with zeros"
        elif (weight := module._parameters.get("weight")) is None or "bias" not in module._parameters:
            found[module] = "the weight or bias is computed, by a parametrisation or a hook"
        elif any(_overrides(module, kind, method) for method in ("forward", "_conv_forward")):
            found[module] = "a forward of its own would be lost"
        elif nn.parameter.is_lazy(weight) or not weight.numel():
            found[module] = "the weight has no size yet"
        elif type(weight) is not nn.Parameter or not weight.is_floating_point():
            found[module] = "the weight is not a plain floating-point tensor"
        elif len(holders[_identity(weight)]) > 1:
            found[module] = "the weight is tied to another module's"
    return found


def convert(module: nn.Module, grid: Grid, positions: Tensor, values: Tensor, fresh_bias: Tensor | None) -> None:
    """Make a layer sparse. One on the meta device comes to the CPU, and takes `fresh_bias`.

    The object stays, and changes its class. So it keeps its hooks and its mode, it may be the model itself, and every
    reference to it holds, whether or not the model knows of it.
    """
    transposed = is_transposed(module)
    weight = module._parameters.pop("values" if isinstance(module, SparseLayer) else "weight")
    assert weight is not None
    bias = module._parameters.pop("bias")
    device = torch.device("cpu") if weight.is_meta else weight.device
    if bias is not None and bias.is_meta and fresh_bias is not None:
        bias = nn.Parameter(fresh_bias.to(device, bias.dtype), bias.requires_grad)
    if not isinstance(module, SparseLayer):
        module.__class__ = SparseConv2d if grid.kernel else SparseLinear
    layer = cast(SparseLayer, module)
    layer._hold(grid, positions.to(device), nn.Parameter(values.to(device, weight.dtype), weight.requires_grad), bias)
    layer._transposed = transposed


def keep_inputs_padded(model: nn.Module) -> None:
    """Stop `nn.TransformerEncoder` from making nested tensors for sparse layers. It looks only at its first layer."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(isinstance(m, SparseLinear) for m in module.modules()):
            module.use_nested_tensor = False


def _dense_class(module: nn.Module) -> type[nn.Module] | None:
    return next((cls for cls in (nn.Linear, nn.Conv2d) if isinstance(module, cls)), None) or _conv1d_class(module)


def _overrides(module: nn.Module, kind: type[nn.Module], method: str) -> bool:
    return hasattr(kind, method) and getattr(getattr(module, method), "__func__", None) is not getattr(kind, method)


def _conv1d_class(module: nn.Module) -> type[nn.Module] | None:
    """The `Conv1D` of transformers, if this is one. It is told by name, since importing that package takes seconds."""
    bases = type(module).__mro__
    return next((cls for cls in bases if cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")), None)


def _identity(parameter: Tensor) -> int:
    """Equal for parameters that are tied, be they one object or two on the same memory."""
    if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
        return parameter.data_ptr() or id(parameter)
    return id(parameter)
