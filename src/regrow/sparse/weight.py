"""A sparse layer's `weight`, for code that was written for a dense layer: it can be read, and not written."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from regrow.base.errors import InputError
from regrow.sparse.pattern import Grid

_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul")
_WRITES = {"__set__", "__setitem__", "register_hook", *(f"__i{name}__" for name in _OPERATORS)}


class _Layer(Protocol):
    values: torch.nn.Parameter
    _grid: Grid
    _transposed: bool
    _name: str

    def dense_weight(self) -> Tensor: ...


class DenseWeight:
    """Stands for a layer's `dense_weight()`, which is made only when more than its shape, dtype or device is asked.

    PyTorch's fused transformer path takes it as the sign to call the layer instead of reading its weight.
    """

    def __init__(self, layer: _Layer) -> None:
        self._layer = layer

    shape = property(lambda self: self._layer._grid.shape)
    ndim = property(lambda self: len(self.shape))
    dtype = property(lambda self: self._layer.values.dtype)
    device = property(lambda self: self._layer.values.device)
    requires_grad = property(lambda self: self._layer.values.requires_grad)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _read(self) -> Tensor:
        if self._layer._transposed:  # its parent takes it for [in, out], and code that sees an nn.Linear for [out, in]
            refuse(self._layer._name, "read")
        return _View.of(self._layer.dense_weight(), self._layer._name)

    def __getattr__(self, name: str) -> Any:
        if name == "grad" or name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the weight of a sparse layer has no {name!r}; see its `.values`")
        return getattr(self._read(), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "_layer":
            refuse(self._layer._name)
        object.__setattr__(self, name, value)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return func(*args, **kwargs)


def _delegate(name: str) -> None:
    setattr(DenseWeight, name, lambda self, *args: getattr(self._read(), name)(*args))


for _name in ("getitem", "setitem", "len", "iter", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    _delegate(f"__{_name}__")
for _name in _OPERATORS:
    _delegate(f"__{_name}__")
    _delegate(f"__r{_name}__")


class _View(Tensor):
    """The copy that `weight` gives, or a view of it such as `.data` or `.T`. A write to it would be lost."""

    layer_name: str

    @classmethod
    def of(cls, tensor: Tensor, layer_name: str) -> Tensor:
        view = tensor.as_subclass(cls)
        view.layer_name = layer_name
        return view

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(DenseWeight, DenseWeight._read, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        target = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
        for written in tree_leaves(target):
            if isinstance(written, cls):
                refuse(written.layer_name)
        with torch._C.DisableTorchFunctionSubclass():
            views = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            args, kwargs = tree_map_only(cls, lambda view: view.as_subclass(Tensor), (args, kwargs))
            result = func(*args, **kwargs)

            def guarded(tensor: Tensor) -> Tensor:
                source = next((view for view in views if torch._C._is_alias_of(tensor, view)), None)  # type: ignore[attr-defined]
                return tensor if source is None else cls.of(tensor, source.layer_name)

            # The compiler follows `_base` until there is none, and each guarded view would have one again.
            if isinstance(result, torch.Size) or getattr(func, "__self__", None) is Tensor._base:
                return result
            return tree_map_only(Tensor, guarded, result)


def refuse(layer_name: str, use: str = "changed") -> NoReturn:
    layer = f"sparse layer {layer_name!r}" if layer_name else "a sparse layer"
    raise InputError(
        f"the `weight` of {layer} cannot be {use}; change its `.values`, read `.dense_weight()` for a copy, "
        "call regrow.densify(model) first, or keep the layer dense with sparsify's `exclude`"
    )
