"""Copies of a model that average its weights, as `AveragedModel` and timm's `ModelEma` do.

They pair tensors entry by entry, and a regrowth changes which weight an entry of `values` is. So a copy that follows is
moved to each new pattern. Any other copy may be a teacher or the best model so far, which must not change: it keeps its
pattern, and its `values` refuse to be averaged with those of another.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from regrow.base.dtensor import assign, is_sharded, memory_of, whole
from regrow.base.errors import InputError
from regrow.sparse.copied import SavedPlain, protect
from regrow.sparse.current_plan import living_layers
from regrow.sparse.layer import SparseLayer
from regrow.sparse.sharded import with_spare_slots

# The names of PyTorch's functions, without underscores or `foreach`. Every way to average has one of the first kind.
_MIXING = {"add", "iadd", "radd", "lerp", "isub"}
_PRESERVING = {"detach", "float", "to", "mul", "rmul", "imul"}
_SAME_DIRECTION = 0.7  # the least cosine


def realigned(values: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """The `values` of the pattern `old`, laid out for the pattern `new`. Blocks that only `new` has are 0."""
    places = torch.searchsorted(old, new).clamp_(max=len(old) - 1)
    return values[places].masked_fill_((old[places] != new)[:, None, None], 0)


def realign(tensor: Tensor, old: Tensor, new: Tensor) -> None:
    """Lay out a tensor like `values` for the pattern `new`. One that is sharded keeps its size, with spare slots."""
    content = whole(tensor)
    content = realigned(content, old.to(content.device), new.to(content.device))
    if is_sharded(tensor):
        assign(tensor, with_spare_slots(content, len(tensor) - len(new)))
    else:
        tensor.data = content


class Copies:
    """The other layers in this process that have the pattern of one of a model's sparse `layers`."""

    def __init__(self, layers: Mapping[str, SparseLayer]) -> None:
        self._layers = layers
        self._followers: weakref.WeakKeyDictionary[SparseLayer, str] = weakref.WeakKeyDictionary()
        self._lists: list[tuple[Sequence[Tensor], dict[str, int]]] = []  # with the index of each layer's tensor

    def follow(self, followers: Mapping[str, SparseLayer]) -> None:
        """Pair these layers with the model's in order, as an averaging update does. The model may hold them too."""
        own = [name for name, layer in self._layers.items() if layer not in {*followers.values(), *self._followers}]
        if len(own) != len(followers):
            raise InputError(
                f"the averaged model has {len(followers)} sparse layers, and the trained one has {len(own)} others; "
                "give a copy of the model that was made after sparsify"
            )
        for name, (its_name, follower) in zip(own, followers.items(), strict=True):
            if not _alike(follower, self._layers[name]):
                raise InputError(
                    f"the averaged model's layer {its_name!r} differs from {name!r} in size, density or block; "
                    "give a copy of the model that was made after sparsify"
                )
        for name, follower in zip(own, followers.values(), strict=True):
            self._followers[follower], follower._resizable = name, self._layers[name]._resizable
            _move(follower, self._layers[name].positions)

    def follow_tensors(self, tensors: Sequence[Tensor], parameters: Sequence[Tensor]) -> None:
        """Pair these tensors in order with the model's `parameters`, or with the trainable ones."""
        if len(tensors) != len(parameters):
            parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if [tensor.shape for tensor in tensors] != [parameter.shape for parameter in parameters]:
            raise InputError(
                "the average's tensors do not have the shapes of model.parameters(); make the average after sparsify"
            )
        # A tensor that shares its parameter's memory moves with it anyway.
        places = {p: index for index, p in enumerate(parameters) if memory_of(tensors[index]) != memory_of(p)}
        indices = {name: places[layer.values] for name, layer in self._layers.items() if layer.values in places}
        self._lists.append((tensors, indices))

    def regrown(self, patterns: Mapping[str, Tensor]) -> None:
        """Move or mark the copies of the layers that have just left these patterns."""
        for follower, name in self._followers.items():
            is_sparse = isinstance(follower, SparseLayer) and not follower.positions.is_meta
            if name in patterns and is_sparse and len(follower.positions) >= len(self._layers[name].positions):
                _move(follower, self._layers[name].positions)
        listed = {tensors[index]: name for tensors, indices in self._lists for name, index in indices.items()}
        for tensor, name in listed.items():
            if name in patterns:
                realign(tensor, patterns[name], self._layers[name].positions)
        moving = {*self._followers, *(self._layers[name] for name in patterns)}
        for other in living_layers():
            if not isinstance(other, SparseLayer) or other in moving or other._sharded:
                continue
            if type(other.values) is not nn.Parameter or other.values.grad is not None:
                continue  # left behind already, or in training
            for name, pattern in patterns.items():
                layer = self._layers[name]
                if _alike(other, layer) and other.positions.equal(pattern.to(other.positions.device)):
                    _outdate(other.values, _Copy(weakref.ref(other), pattern, weakref.ref(layer), name))
                    break


def _alike(one: SparseLayer, other: SparseLayer) -> bool:
    if not isinstance(one, SparseLayer) or one.positions.is_meta:  # it may have been made dense again
        return False
    return one._grid == other._grid and one.positions.shape == other.positions.shape


@torch.no_grad()
def _move(follower: SparseLayer, positions: Tensor) -> None:
    _release(follower.values)
    positions = positions.to(follower.positions.device)
    values = realigned(follower._gathered(follower.values), follower.positions, positions)
    if len(positions) < len(follower.positions):
        follower._shrink(torch.arange(len(positions), device=positions.device))
    assign(follower.values, with_spare_slots(values, follower._spare))
    protect(follower.positions.copy_(positions))


class _Copy(NamedTuple):
    """A layer that a regrowth left behind and its pattern; the layer that moved on and its name."""

    layer: "weakref.ref[SparseLayer]"
    positions: Tensor
    original: "weakref.ref[SparseLayer]"
    name: str


class _Outdated(SavedPlain):
    """The values of such a layer, or a view or multiple of them. Training or overwriting it makes it ordinary again."""

    _of: _Copy

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_dynamo_compiling():
                return func(*args, **kwargs or {})
            name = getattr(func, "__name__", "")
            verb = "isub" if name.endswith("sub_") else name.strip("_").removeprefix("foreach_")
            if verb in _MIXING:
                _refuse_mixing([each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)])
            result = func(*args, **kwargs or {})
            if args and isinstance(first := args[0], _Outdated) and isinstance(layer := first._of.layer(), SparseLayer):
                if verb == "copy" and first.data_ptr() == layer.values.data_ptr():
                    _overwritten(layer, first._of.original())
                elif (verb in _PRESERVING or func == Tensor.data.__get__) and type(result) is Tensor:  # type: ignore[attr-defined]
                    _outdate(result, first._of)
            return result


class _OutdatedParameter(_Outdated, nn.Parameter):
    pass


def _outdate(values: Tensor, of: _Copy) -> None:
    values.__class__ = _OutdatedParameter if isinstance(values, nn.Parameter) else _Outdated
    cast(_Outdated, values)._of = of


def _release(values: Tensor) -> None:
    if isinstance(values, _OutdatedParameter):
        del values._of
        values.__class__ = nn.Parameter  # type: ignore[assignment]


def _overwritten(layer: SparseLayer, original: SparseLayer | None) -> None:
    """An average may start as a copy of the parameters alone, which then need their pattern too."""
    _release(layer.values)
    if original is None or original._sharded:
        return
    if _alike(original, layer) and layer.values.equal(original.values.to(layer.values)):
        layer.positions.copy_(original.positions)


def _has_other_pattern(operand: Tensor, layer: SparseLayer, of: _Copy) -> bool:
    """Whether an operand comes from the weights of a layer with another pattern, and is not noise, say.

    An operand such as `0.01 * (weights - average)` is a plain tensor, so its values have to tell: without the part that
    is a multiple of the copy's own weights, it is nearly a multiple of the other layer's.
    """
    if isinstance(operand, _Outdated):
        return operand._of.positions is not of.positions
    own = nn.functional.normalize(layer.values.detach().flatten().double(), dim=0)

    def direction(tensor: Tensor) -> Tensor:
        vector = tensor.detach().flatten().to(own)
        return nn.functional.normalize(vector - (vector @ own) * own, dim=0)

    others = (other for other in living_layers() if isinstance(other, SparseLayer) and other is not layer)
    return any(
        (direction(operand) @ direction(other.values)).abs() > _SAME_DIRECTION
        for other in others
        if _alike(other, layer) and not other._sharded
        if not other.positions.equal(of.positions.to(other.positions.device))
    )


def _refuse_mixing(tensors: list[Tensor]) -> None:
    spoilt = []
    for tensor in tensors:
        if not isinstance(tensor, _Outdated) or not isinstance(layer := tensor._of.layer(), SparseLayer):
            continue
        if layer.values.grad is not None:  # it is a model in training, and this is its optimiser
            _release(layer.values)
        elif isinstance(layer.values, _Outdated):
            of = layer.values._of
            if any(_has_other_pattern(each, layer, of) for each in tensors if each.shape == tensor.shape):
                layer.positions.copy_(of.positions)  # timm copies the model's before it averages
                spoilt.append(of.name)
    if spoilt:
        raise InputError(
            f"this update would average unrelated weights: a regrowth has changed the pattern of layer {spoilt[0]!r}, "
            "but not that of its copy; call regrower.follow(averaged_model) before training"
        )
