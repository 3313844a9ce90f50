"""Weights that take no memory until they are needed, so that no process has to hold a whole model.

A deferred tensor has a source, which can make its values at any time. While it is absent, its data is one element that
is broadcast to its shape. So its shape, dtype and ties can be read as ever, and a read of its values gives NaN.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators, seed_all

Make = Callable[[], Sequence[Tensor]]
Initializer = Callable[[str, Tensor], object]

_SOURCE = "_deferred_source"
_READING_PROPERTIES = {Tensor.T, Tensor.mT, Tensor.H, Tensor.mH, Tensor.data, Tensor.real, Tensor.imag}
_NOT_READING = {"__set__", "data_ptr", "dim", "element_size", "is_floating_point", "numel", "size"}
_UNSET_BYTE = 0xA5

_Mode = Literal["never", "on request", "always"]
_mode = ContextVar[_Mode]("deferring", default="never")
_newly_deferred = ContextVar[list[Tensor] | None]("newly deferred", default=None)


@dataclass
class _Source:
    make: Make
    index: int
    """The tensor's place in what `make` gives."""
    on_drop: Callable[[], object]
    placeholder: Tensor
    """The tensor's data while it is absent. It is kept, so that no loaded data can get its address."""


def defer_weights(model: nn.Module, initialize: Initializer) -> None:
    """Have each process of a run make only its own part of a model that was built on the meta device.

    Call it in the function that makes the task. Buffers are filled at once, and parameters when a process needs them.
    Outside a run, all are filled at once.

    Args:
        model: Its parameters and buffers that are not on the meta device stay as they are.
        initialize: `initialize(name, tensor)` fills the tensor of that name in place, by drawing it or from a file. It
            may be called several times for a name, and the global generators are then seeded alike. A tied tensor goes
            by its first name.
    """
    seed = int(torch.randint(2**62, (), device="cpu"))
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_meta:
            make = partial(_initialized, initialize, seed, name, torch.empty_like(tensor))
            defer([tensor], make)
            if not isinstance(tensor, nn.Parameter):
                settle([tensor])
    if _mode.get() == "never":
        settle(model.parameters())


def _initialized(initialize: Initializer, seed: int, name: str, like: Tensor) -> list[Tensor]:
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    raw = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    tensor.fill_(math.nan) if tensor.is_floating_point() else raw.fill_(_UNSET_BYTE)
    with keeping_generators():
        seed_all(seed, "initialize", name)
        initialize(name, tensor)
    if tensor.numel() and (tensor.max().isnan() if tensor.is_floating_point() else (raw == _UNSET_BYTE).all()):
        raise InputError(
            f"the function given to defer_weights left {name} unset, or with NaN; fill every tensor in place, "
            "as tensor.copy_(values) does, and that includes the buffers which no file holds"
        )
    return [tensor]


def deferring() -> AbstractContextManager[None]:
    """The models that are built inside may be left with absent weights, since the caller knows how to load them."""
    return _in_mode("always")


def not_deferring() -> AbstractContextManager[None]:
    """For a user's code that makes no task, such as the top of a file."""
    return _in_mode("never")


@contextmanager
def noting_deferred() -> Iterator[list[Tensor]]:
    """The list gets the tensors that are deferred inside."""
    noted: list[Tensor] = []
    token = _newly_deferred.set(noted)
    try:
        yield noted
    finally:
        _newly_deferred.reset(token)


def making_task(*, users: bool) -> AbstractContextManager[None]:
    """A user's function defers only what it asks to. A model that it gets from `regrow.load`, say, must be whole."""
    return _in_mode("never" if not is_deferring() else "on request" if users else "always")


def on_request() -> AbstractContextManager[None]:
    """For a public function by which a user's task asks to defer a model."""
    return _in_mode("never" if _mode.get() == "never" else "always")


def is_deferring() -> bool:
    return _mode.get() == "always"


@contextmanager
def _in_mode(mode: _Mode) -> Iterator[None]:
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


def tensors_of(*modules: nn.Module) -> list[Tensor]:
    """Their parameters and buffers, each once."""
    return list(dict.fromkeys(tensor for module in modules for tensor in chain(module.parameters(), module.buffers())))


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The data of an absent tensor."""
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu").expand(tuple(shape))


def defer(tensors: Sequence[Tensor], make: Make, on_drop: Callable[[], object] = bool) -> None:
    """Free the tensors. `make()` gives new values for them all, the same each time. `on_drop` frees what they cache."""
    for index, tensor in enumerate(tensors):
        if tensor.is_meta:  # whose `.data` cannot change device
            twin = placeholder(tensor.shape, tensor.dtype)
            twin = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
            vars(twin).update(vars(tensor))
            torch.utils.swap_tensors(tensor, twin)
        vars(tensor)[_SOURCE] = _Source(make, index, on_drop, tensor)
    drop(tensors)
    if (noted := _newly_deferred.get()) is not None:
        noted.extend(tensors)


def is_deferred(tensor: Tensor) -> bool:
    """Whether it has a source, be it absent or loaded."""
    return _SOURCE in vars(tensor)


def is_absent(tensor: Tensor) -> bool:
    source = vars(tensor).get(_SOURCE)
    return source is not None and source.placeholder.data_ptr() == tensor.data_ptr()


def was_changed(tensor: Tensor) -> bool:
    """Whether a tensor that should be absent has been replaced, or written to, which its source knows nothing of."""
    if not is_absent(tensor):
        return is_deferred(tensor)
    return tensor.is_floating_point() and tensor.numel() > 0 and not tensor.detach().as_strided([], []).isnan()


def values_of(*tensors: Tensor) -> list[Tensor]:
    """Their data. That of an absent one is made for the caller, and the tensor stays absent."""
    made: dict[Make, Sequence[Tensor]] = {}
    values = []
    for tensor in tensors:
        if not is_absent(tensor):
            values.append(tensor.detach())
            continue
        source = vars(tensor)[_SOURCE]
        if source.make not in made:
            with torch.no_grad():
                made[source.make] = source.make()
        values.append(made[source.make][source.index].to(tensor.dtype))
    return values


def value_of(tensor: Tensor) -> Tensor:
    return values_of(tensor)[0]


def load(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Give the absent ones their values, and return those."""
    together: dict[Make, list[Tensor]] = {}
    for tensor in filter(is_absent, dict.fromkeys(tensors)):
        together.setdefault(vars(tensor)[_SOURCE].make, []).append(tensor)
    for group in together.values():
        for tensor, value in zip(group, values_of(*group), strict=True):
            tensor.data = value
    return list(chain(*together.values()))


def drop(tensors: Iterable[Tensor], dtype: torch.dtype | None = None) -> None:
    """Make deferred tensors absent. With a `dtype`, they come back in that."""
    for tensor in tensors:
        source = vars(tensor)[_SOURCE]
        tensor.data = source.placeholder = placeholder(tensor.shape, dtype or tensor.dtype)
        source.on_drop()


def settle(tensors: Iterable[Tensor]) -> None:
    """Load the tensors for good. They are ordinary ones from then on."""
    load(tensors := list(tensors))
    forget(tensors)


def forget(tensors: Iterable[Tensor]) -> None:
    """Let go of their sources, which may hold a file open."""
    for tensor in tensors:
        vars(tensor).pop(_SOURCE, None)


@contextmanager
def present(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Those that are absent have their values while this lasts."""
    loaded = load(tensors)
    try:
        yield
    finally:
        drop(loaded)


@contextmanager
def around_calls(module: nn.Module, context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """While this lasts, each call of the module runs in a new `context()`."""
    call = ExitStack()

    def enter(*_: object) -> None:
        call.enter_context(context())

    with module.register_forward_pre_hook(enter), module.register_forward_hook(lambda *_: call.close()), call:
        yield


@contextmanager
def on_demand(*modules: nn.Module, keep: bool = False) -> Iterator[None]:
    """For running modules without gradients: an absent weight is made for each operation that reads it.

    With `keep`, it is loaded by the first one, and stays until the end.
    """
    with ExitStack() as stack:
        for module in {part: None for root in modules for part in root.modules()}:
            # A sparse layer's kernels read its tensors' memory without an operation of PyTorch.
            if any(map(is_absent, module.buffers(recurse=False))):
                own = tensors_of(module)
                context = partial(_kept, stack, own) if keep else partial(present, own)
                stack.enter_context(around_calls(module, context))
        if any(map(is_absent, tensors_of(*modules))):
            stack.enter_context(_OnDemand(stack if keep else None))
        yield


@contextmanager
def _kept(stack: ExitStack, tensors: Sequence[Tensor]) -> Iterator[None]:
    stack.enter_context(present(tensors))
    yield


class _OnDemand(TorchFunctionMode):
    """It sees operations and not modules, since a module may read another's weight without calling it."""

    def __init__(self, keeping: ExitStack | None) -> None:
        super().__init__()
        self._keeping = keeping

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if func.__self__ in _READING_PROPERTIES if name == "__get__" else name not in _NOT_READING:
            args, kwargs = tree_map_only(Tensor, self._with_values, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _with_values(self, tensor: Tensor) -> Tensor:
        if not is_absent(tensor):
            return tensor
        if self._keeping is None:
            return value_of(tensor)
        self._keeping.enter_context(present([tensor]))
        return tensor
