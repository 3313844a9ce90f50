"""Which dense layers can become sparse, and turning one into a sparse layer and back where it stands."""

from collections import defaultdict
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from regrow.base.deferred import value_of
from regrow.sparse.conv import SparseConv2d
from regrow.sparse.int8 import Int8Linear
from regrow.sparse.layer import SparseLayer
from regrow.sparse.linear import SparseLinear
from regrow.sparse.pattern import Grid

_OURS = SparseLinear, Int8Linear
_PRODUCT_NAMES = {"weight", "bias", "T", "t", "torch", "nn", "functional", "F", "linear", "matmul"}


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
    weight = value_of(cast(Tensor, module.weight))
    return weight.T if is_transposed(module) else weight


def shape_of(module: nn.Module) -> torch.Size:
    """A dense, sparse or int8 layer's `[out, in, *kernel]`."""
    if isinstance(module, SparseLayer | Int8Linear):
        return module._grid.shape
    return cast(Tensor, module.weight).shape[:: -1 if is_transposed(module) else 1]


def obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """For each layer with a weight matrix that cannot become sparse, why not."""
    holders = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders[_identity(parameter)].add(module)

    found: dict[nn.Module, str] = {}
    for module in model.modules():
        if isinstance(module, SparseLayer):
            continue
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
        elif _overrides(module, kind, "_conv_forward") or (
            _overrides(module, kind, "forward") and not (kind is nn.Linear and _spells_out_linear(module))
        ):
            found[module] = "a forward of its own would be lost"
        elif nn.parameter.is_lazy(weight) or not weight.numel():
            found[module] = "the weight has no size yet"
        elif type(weight) is not nn.Parameter or not weight.is_floating_point():
            found[module] = "the weight is not a plain floating-point tensor"
        elif len(holders[_identity(weight)]) > 1:
            found[module] = "the weight is tied to another module's"
    return found


def bare_matrices(model: nn.Module) -> dict[str, nn.Module]:
    """The weight matrices that belong to no layer, such as stacked experts, by name and with the module of each.

    Embedding tables are not among them, nor is a parameter with a batch dimension of 1, which is added to its input.
    """
    blocked, found = obstacles(model), {}
    known = {
        parameter
        for module in model.modules()
        if module in blocked
        or has_sparse_form(module)
        or isinstance(module, SparseLayer | nn.Embedding | nn.EmbeddingBag | nn.LayerNorm)
        for parameter in module.parameters()
    }
    for name, parameter in model.named_parameters():
        if parameter in known or nn.parameter.is_lazy(parameter):
            continue
        if sum(size > 1 for size in parameter.shape) > 1 and len(parameter) > 1:
            found[name] = model.get_submodule(name.rpartition(".")[0])
    return found


def convert(
    module: nn.Module, name: str, grid: Grid, positions: Tensor, values: Tensor, fresh_bias: Tensor | None
) -> None:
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
    layer = cast(SparseLayer, module)
    if not isinstance(module, SparseLayer):
        layer._dense_class = type(module)
        module.__class__ = SparseConv2d if grid.kernel else SparseLinear
    layer._hold(grid, positions.to(device), nn.Parameter(values.to(device, weight.dtype), weight.requires_grad), bias)
    layer._transposed, layer._name = transposed, name


def can_revert(layer: SparseLayer) -> bool:
    """Whether a dense layer can do all that this one does."""
    return "values" in layer._parameters and type(layer).forward is SparseLayer.forward


def revert(layer: SparseLayer) -> None:
    """Undo `convert`, with zeros for the missing connections. A layer that was never dense becomes PyTorch's."""
    with torch.no_grad():
        weight, trains = layer.dense_weight(), layer.values.requires_grad
    dense: nn.Module = layer
    kind = layer._dense_class
    if kind is None and isinstance(layer, SparseConv2d):
        window: Any = {key: getattr(layer, key) for key in ("kernel_size", "stride", "padding", "dilation")}
        plain = nn.Conv2d(layer.in_channels, layer.out_channels, device="meta", **window)
        vars(dense).update(vars(plain) | vars(dense))
    del layer.values, layer.positions
    for key in ("block", "_grid", "_key", "_planned", "_recorder", "_transposed", "_dense_class", "_name"):
        vars(dense).pop(key, None)
    vars(dense).pop("_resizable", None)
    dense.__class__ = kind or (nn.Conv2d if isinstance(layer, SparseConv2d) else nn.Linear)
    weight = weight.T.contiguous() if is_transposed(dense) else weight
    dense._parameters = {"weight": nn.Parameter(weight, trains), **dense._parameters}


def keep_inputs_padded(model: nn.Module) -> None:
    """Stop `nn.TransformerEncoder` from making nested tensors for sparse layers. It looks only at its first layer."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(isinstance(m, _OURS) for m in module.modules()):
            module.use_nested_tensor = False


def _dense_class(module: nn.Module) -> type[nn.Module] | None:
    if isinstance(module, SparseLayer):
        return None
    return next((cls for cls in (nn.Linear, nn.Conv2d) if isinstance(module, cls)), None) or _conv1d_class(module)


def _overrides(module: nn.Module, kind: type[nn.Module], method: str) -> bool:
    return hasattr(kind, method) and getattr(getattr(module, method), "__func__", None) is not getattr(kind, method)


def _spells_out_linear(module: nn.Module) -> bool:
    """Whether a `forward` of its own is only `x @ weight.T + bias` written out, as Falcon's is.

    A trial alone would miss dropout, a clamp or a switch that is off now, so its code may name nothing else either.
    """
    forward: Any = getattr(module.forward, "__func__", None)
    code = getattr(forward, "__code__", None)
    if code is None or code.co_argcount + code.co_kwonlyargcount != 2 or code.co_freevars:
        return False
    if not (set(code.co_names) <= _PRODUCT_NAMES and set(code.co_consts) <= {None, forward.__doc__}):
        return False
    numbers = torch.arange(-9, 11, dtype=torch.float64, device="cpu")
    x, weight, bias = numbers[:12].view(2, 2, 3), numbers[12:18].view(2, 3), numbers[18:]
    trial = SimpleNamespace(weight=weight, bias=None if module.bias is None else bias)
    try:
        return torch.equal(forward(trial, x), nn.functional.linear(x, weight, trial.bias))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _conv1d_class(module: nn.Module) -> type[nn.Module] | None:
    """The `Conv1D` of transformers, if this is one. It is told by name, since importing that package takes seconds."""
    bases = type(module).__mro__
    return next((cls for cls in bases if cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")), None)


def _identity(parameter: Tensor) -> int:
    """Equal for parameters that are tied, be they one object or two on the same memory."""
    if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
        return parameter.data_ptr() or id(parameter)
    return id(parameter)
