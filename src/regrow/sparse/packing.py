"""A model's tensors as a shipped folder stores them, and putting them back without ever making a weight dense.

They have their names in the state dict, but for these:

- A sparse layer has `gaps` in the place of `positions`.
- An int8 layer has integers as `values`, also if it is dense, and then as `[outputs, inputs, ...]`. It has `scales`.
- A buffer that the state dict leaves out has `buffer:` before its name. A model on the meta device needs it.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensor, LazyTensors, lazy
from regrow.base.wording import listed
from regrow.sparse.conversion import (
    convert,
    has_sparse_form,
    is_transposed,
    keep_inputs_padded,
    module_names,
    obstacles,
    shape_of,
    weight_of,
)
from regrow.sparse.gaps import as_gaps, from_gaps
from regrow.sparse.int8 import LINEAR_LIMIT, STORED_LIMIT, Int8Embedding, Int8Layer, Int8Linear, quantized, widened
from regrow.sparse.kernels.inference import MOST_INPUTS
from regrow.sparse.layer import SparseLayer, check_values
from regrow.sparse.linear import SparseLinear
from regrow.sparse.pattern import Grid
from regrow.sparse.pretrained import wrap_save_pretrained
from regrow.sparse.stored import Descriptions, describe, described_layers, misfit

_BUFFER = "buffer:"
_KINDS = SparseLayer, nn.Embedding, nn.EmbeddingBag
_OUTLIERS = ("outliers", "outlier_weights")


class Packed(NamedTuple):
    tensors: Mapping[str, Tensor]
    sparse: Descriptions
    int8: Sequence[str]
    """Layers, under each of their names."""

    def part(self, prefix: str) -> "Packed":
        """That of the submodule whose names start with this."""

        def inside(named: Mapping[str, Any], mark: str = "") -> dict[str, Any]:
            start = mark + prefix
            return {mark + name.removeprefix(start): named[name] for name in named if name.startswith(start)}

        sparse = {
            name: {**layer, "aliases": [*inside(dict.fromkeys(layer["aliases"]))]}
            for name, layer in inside(self.sparse).items()
        }
        return Packed(inside(self.tensors) | inside(self.tensors, _BUFFER), sparse, [*inside(dict.fromkeys(self.int8))])


def pack_state(state: Mapping[str, Tensor], sparse: Descriptions) -> Packed:
    """Its tensors are lazy. Gaps are made once for their size, and again at each lookup."""
    entries = dict(lazy(state).entries)
    for name, description in sparse.items():
        for alias in (name, *description["aliases"]):
            if positions := entries.pop(_key(alias, "positions"), None):  # an int8 layer has gaps already
                entries[_key(alias, "gaps")] = _lazy_gaps(positions)
    return Packed(LazyTensors(entries), sparse, ())


def _lazy_gaps(positions: LazyTensor) -> LazyTensor:
    gaps = as_gaps(positions.load())
    return LazyTensor(gaps.dtype, gaps.shape, lambda: as_gaps(positions.load()))


def unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that the state dict leaves out, by their packed names."""
    state, buffers = model.state_dict(), model.named_buffers(remove_duplicate=False)
    return {_BUFFER + key: buffer for key, buffer in buffers if key not in state and not buffer.is_meta}


def pack(model: nn.Module, int8: Collection[str] = (), outliers: Mapping[str, Tensor] | None = None) -> Packed:
    """`int8` names whole groups from `quantizable`. `outliers` has, for dense layers among them, inputs to keep."""
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    if odd := [key for key, value in state.items() if not isinstance(value, Tensor) or value.is_meta]:
        raise InputError(f"{listed(odd)} has no stored numbers, and a shipped folder holds only tensors; load it first")
    tensors = state | unsaved_buffers(model)
    for names in (names for names in quantizable(model) if names[0] in int8):
        first, layers = modules[names[0]], [modules[name] for name in names]
        limit = LINEAR_LIMIT if Int8Linear in map(_int8_class, layers) else STORED_LIMIT
        if isinstance(first, SparseLayer):
            values, scales = quantized(first.values, first._grid, first.positions, limit)
        else:
            values, scales = quantized(weight_of(first), None, None, limit)
        if not scales.isfinite().all():
            raise InputError(f"{names[0] or 'the model'} has weights that are NaN or infinite, which int8 cannot hold")
        for name in names:
            tensors.pop(_key(name, "weight"), None)
            tensors |= {_key(name, "values"): values, _key(name, "scales"): scales}
            if outliers and name in outliers:
                kept = outliers[name], weight_of(modules[name]).T[outliers[name]].float()
                tensors |= {_key(name, part): tensor for part, tensor in zip(_OUTLIERS, kept, strict=True)}
    already = [name for name, module in modules.items() if isinstance(module, Int8Layer)]
    packed = pack_state(tensors, describe(model))
    return Packed(dict(packed.tensors), packed.sparse, (*already, *int8))


def quantizable(model: nn.Module) -> list[list[str]]:
    """The names of the layers that can be int8, in groups that share one weight."""
    groups: dict[Tensor, list[str]] = defaultdict(list)
    unfit = set()
    for name, module in model.named_modules(remove_duplicate=False):
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if key == ("values" if isinstance(module, SparseLayer) else "weight"):
                groups[parameter].append(name)
            else:
                unfit.add(parameter)
    return [
        names
        for weight, names in groups.items()
        if weight not in unfit and weight.is_floating_point() and weight.ndim > 1 and weight.numel()
        if any(isinstance(layer := model.get_submodule(name), _KINDS) or has_sparse_form(layer) for name in names)
        if len({is_transposed(model.get_submodule(name)) for name in names}) == 1
    ]


@torch.inference_mode(False)
def unpack(model: nn.Module, packed: Packed) -> None:
    """Give a model its sparse and int8 layers and all its tensors. It ends frozen, and on the CPU."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("it has lazy layers, which have no size yet")
    state = {key: tensor for key, tensor in packed.tensors.items() if not key.startswith(_BUFFER)}
    modules, names = dict(model.named_modules(remove_duplicate=False)), module_names(model)
    _untie(modules, state)
    sparse = described_layers(model, packed.sparse)
    if absent := [name for name in packed.int8 if name not in modules]:
        raise InputError(f"it has no layer {listed(absent)}")
    classes = {modules[name]: _int8_class(modules[name]) for name in packed.int8}

    for module in dict.fromkeys([*sparse, *classes]):
        name = names[module][0]
        stored = {part: state.get(_key(name, part)) for part in ("values", "gaps", "scales", *_OUTLIERS)}
        grid, positions = None, None
        if module in sparse:
            _, grid, count = sparse[module]
            check_values(stored["values"], count, grid, _key(name, "values"))
            positions = from_gaps(stored["gaps"] if stored["gaps"] is not None else torch.empty(()), grid, count, name)
        if module in classes:
            _check_int8(name, stored, shape_of(module), is_sparse=module in sparse)
        if kind := classes.get(module):
            _become(module, kind, name, grid, stored)
            continue
        values, scales = cast(Tensor, stored["values"]), stored["scales"]
        values = values if scales is None else widened(values, scales, grid, positions)
        if grid and positions is not None:
            convert(module, name, grid, positions, values, None)
            own = {"values": module.values, "positions": module.positions}
        else:
            own = {"weight": values.T.contiguous() if is_transposed(module) else values}
        for alias in names[module]:
            for part in stored:
                state.pop(_key(alias, part), None)
            state |= {_key(alias, part): cast(Tensor, tensor) for part, tensor in own.items()}

    _assign(model.requires_grad_(False), state)
    for name, module in modules.items():
        for part, buffer in module._buffers.items():
            saved = packed.tensors.get(_BUFFER + _key(name, part))
            if buffer is not None and saved is not None and saved.shape == buffer.shape:
                module._buffers[part] = saved.to(buffer.dtype, copy=True)
        held = vars(module) | module._buffers
        if empty := [part for part, value in held.items() if isinstance(value, Tensor) and value.is_meta]:
            raise InputError(f"{_key(name, empty[0])} is on the meta device, and is not stored")
    keep_inputs_padded(model)
    wrap_save_pretrained()
    model.cpu().eval()


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters that this thread makes go to the meta device. Buffers do not, since no file may have them."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread or type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _assign(model: nn.Module, state: dict[str, Tensor]) -> None:
    """The tensors become the model's own, in its dtypes and with its ties. No other two parameters share one."""
    made: dict[Tensor, Tensor] = {}
    taken = set()
    for key, own in model.state_dict(keep_vars=True).items():
        if key in state and own not in made:
            is_shared = state[key] in taken and own is not state[key] and own.is_floating_point()
            taken.add(state[key])
            tensor = state[key].detach().to(own.dtype, copy=is_shared)
            made[own] = nn.Parameter(tensor, requires_grad=False) if isinstance(own, nn.Parameter) else tensor
        if key in state:
            state[key] = made[own]
    try:
        model.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise InputError(misfit(error)) from None


def _untie(modules: Mapping[str, nn.Module], state: Mapping[str, Tensor]) -> None:
    """Parameters stay tied only where the same is stored for them. transformers builds Flan-T5 tied, and it is not."""
    versions: dict[Tensor, dict[int, nn.Parameter]] = defaultdict(dict)
    for name, module in modules.items():
        for part, parameter in module._parameters.items():
            stored = state.get(_key(name, part), state.get(_key(name, "values")))
            if parameter is not None and stored is not None:
                known = versions[parameter]
                own = nn.Parameter(torch.empty_like(parameter, device="meta"), False) if known else parameter
                module._parameters[part] = known.setdefault(stored.data_ptr(), own)


def _int8_class(layer: nn.Module) -> type[Int8Layer] | None:
    """What an int8 layer becomes. None if there is no kernel for it: then its weight is widened on loading."""
    if type(layer) is nn.Embedding and layer.max_norm is None and "forward" not in vars(layer):
        return Int8Embedding
    # A subclass may have members of its own, and that of nn.MultiheadAttention has its weight read directly.
    is_dense = type(layer) is nn.Linear or type(layer).__module__.startswith("transformers.")
    is_plain = type(layer) is SparseLinear or (is_dense and has_sparse_form(layer) and not obstacles(layer))
    return Int8Linear if is_plain and len(shape := shape_of(layer)) == 2 and shape[1] <= MOST_INPUTS else None


def _check_int8(name: str, stored: Mapping[str, Tensor | None], shape: torch.Size, *, is_sparse: bool) -> None:
    values, scales = stored["values"], stored["scales"]
    if values is None or scales is None or values.dtype != torch.int8:
        raise InputError(f"{name!r} is listed as int8, and is not stored so")
    if scales.shape != shape[:1] or not (is_sparse or values.shape == shape):
        raise InputError(f"{name!r} is stored with the shape {[*values.shape]}, and the model's is {[*shape]}")


def _become(
    module: nn.Module, kind: type[Int8Layer], name: str, grid: Grid | None, stored: Mapping[str, Tensor | None]
) -> None:
    """As in `convert`, the object stays and changes its class."""
    grid, transposed = grid or Grid.of(shape_of(module), 1), is_transposed(module)
    weight = cast(Tensor, module._parameters.pop("values" if isinstance(module, SparseLayer) else "weight"))
    module._buffers.pop("positions", None)
    for key in ("_key", "_planned", "_dense_class"):
        vars(module).pop(key, None)
    module.__class__ = kind
    vars(module).update(_grid=grid, _transposed=transposed, _name=name)
    if kind is Int8Linear:
        vars(module).update(in_features=grid.in_features, out_features=grid.out_features)
    module._buffers.update(stored, scales=cast(Tensor, stored["scales"]).to(weight.dtype))


def _key(layer: str, part: str) -> str:
    return f"{layer}.{part}" if layer else part
