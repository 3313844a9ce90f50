"""Copies of a model that average its weights, as `AveragedModel` and timm's `ModelEma` do.

They pair tensors entry by entry, and a regrowth changes which weight an entry of `values` is. So a copy that follows is
moved to each new pattern. Any other copy may be a teacher or the best model so far, which must not change: it keeps its
pattern, and its `values` refuse to be averaged with those of another.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from regrow.base.errors import InputError
from regrow.sparse.layer import SparseLayer
from regrow.sparse.tracing import living_layers, newest_serial

# The names of PyTorch's functions, without underscores or `foreach`. Every way to average has one of the first kind.
_MIXING = {"add", "iadd", "radd", "lerp", "isub"}
_PRESERVING = {"detach", "float", "to", "mul", "rmul", "imul"}


def realigned(values: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """The `values` of the pattern `old`, laid out for the pattern `new`. Blocks that only `new` has are 0."""
    places = torch.searchsorted(old, new).clamp_(max=len(old) - 1)
    return values[places].masked_fill_((old[places] != new)[:, None, None], 0)


class Copies:
    """The other layers in this process that have the pattern of one of a model's sparse `layers`."""

    def __init__(self, layers: Mapping[str, SparseLayer]) -> None:
        self._layers = layers
        self._followers: weakref.WeakKeyDictionary[SparseLayer, str] = weakref.WeakKeyDictionary()
        self._newest = -1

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
            self._followers[follower] = name
            _move(follower, self._layers[name].positions)

    def protect_patterns(self) -> None:
        """Keep the `positions` of new copies from being averaged. It costs nothing while there are no new layers."""
        if self._newest != (newest := newest_serial()):
            self._newest = newest
            for layer in self._layers.values():
                for each in self._copies(layer, layer.positions):
                    each.positions.__class__ = _Positions

    def regrown(self, name: str, before: Tensor) -> None:
        """Deal with the copies of a layer whose pattern was `before` until now."""
        layer = self._layers[name]
        for follower, followed in self._followers.items():
            if followed == name:
                _move(follower, layer.positions)
        for each in self._copies(layer, before):
            if each.values.grad is None and type(each.values) is nn.Parameter:
                _outdate(each.values, _Copy(weakref.ref(each), before, weakref.ref(layer), name))

    def _copies(self, layer: SparseLayer, positions: Tensor) -> Iterator[SparseLayer]:
        own = {each for each in self._layers.values() if each.values.requires_grad} | {layer}
        for each in cast(list[SparseLayer], living_layers()):
            if each not in own and _alike(each, layer) and each.positions.to(positions.device).equal(positions):
                yield each


def _alike(one: SparseLayer, other: SparseLayer) -> bool:
    if not isinstance(one, SparseLayer) or one.positions.is_meta:  # it may have been made dense again
        return False
    return one._grid == other._grid and one.positions.shape == other.positions.shape


@torch.no_grad()
def _move(follower: SparseLayer, positions: Tensor) -> None:
    _release(follower.values)
    positions = positions.to(follower.positions.device)
    follower.values.copy_(realigned(follower.values, follower.positions, positions))
    follower.positions.copy_(positions).__class__ = _Positions


class _SavedPlain(Tensor):
    """A tensor whose copies and pickles are ordinary ones."""

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            data = Tensor.detach(self)
        return nn.Parameter(data, self.requires_grad) if isinstance(self, nn.Parameter) else data

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


class _Positions(_SavedPlain):
    """A pattern that ignores an average of itself. In floats, `0.99 * p + 0.01 * p` often truncates to `p - 1`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def detach(self) -> Tensor:
        return super().detach().as_subclass(_Positions)

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        return self if other.is_floating_point() else super().copy_(other, non_blocking)


class _Copy(NamedTuple):
    """A layer that a regrowth left behind and its pattern; the layer that moved on and its name."""

    layer: "weakref.ref[SparseLayer]"
    positions: Tensor
    original: "weakref.ref[SparseLayer]"
    name: str


class _Outdated(_SavedPlain):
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
    if original is not None and _alike(original, layer) and layer.values.equal(original.values.to(layer.values)):
        layer.positions.copy_(original.positions)


def _refuse_mixing(tensors: list[Tensor]) -> None:
    spoilt = []
    for tensor in tensors:
        if not isinstance(tensor, _Outdated) or not isinstance(layer := tensor._of.layer(), SparseLayer):
            continue
        if layer.values.grad is not None:  # it is a model in training, and this is its optimiser
            _release(layer.values)
        elif isinstance(layer.values, _Outdated):
            of = layer.values._of
            others = (each for each in tensors if each.shape == tensor.shape)
            if any(not isinstance(each, _Outdated) or each._of.positions is not of.positions for each in others):
                layer.positions.copy_(of.positions)  # timm copies the model's before it averages
                spoilt.append(of.name)
    if spoilt:
        raise InputError(
            f"this update would average unrelated weights: a regrowth has changed the pattern of layer {spoilt[0]!r}, "
            "but not that of its copy; call regrower.follow(averaged_model) before training"
        )
