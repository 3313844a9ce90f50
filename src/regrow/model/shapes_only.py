"""Running blocks for their shapes alone, which profiles a model of any size in seconds and in little memory.

The tensors are ordinary ones on the CPU, so the same kernels are chosen and the same tensors saved as in a step. But
weights get memory that is never written, which costs nothing. An operation on them is not computed, and its results
get such memory too. All else, such as the data, masks and rotary angles, is computed as ever.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from regrow.base.deferred import is_absent
from regrow.optim.ema import with_values
from regrow.sparse.kernels import cpu
from regrow.sparse.kernels.plan import Plan
from regrow.sparse.layer import SparseLayer
from regrow.sparse.sparsify import sparse_layers

MOST_WEIGHTS_RUN = 150_000_000
_READABLE = 64  # a result of so few elements may be read as numbers, so it gets zeros


def is_too_large_to_run(model: nn.Module) -> bool:
    """Whether a dry run should go by shapes. Only deferred weights count, and a sparse layer's as if it were dense."""
    dense = {layer.values: layer._grid.shape.numel() for layer in sparse_layers(model).values()}
    return sum(dense.get(weight, weight.numel()) for weight in filter(is_absent, model.parameters())) > MOST_WEIGHTS_RUN


class ShapesOnly(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._unwritten: WeakSet[torch.UntypedStorage] = WeakSet()

    @contextmanager
    def visit(self, module: nn.Module) -> Iterator[None]:
        """In place of `visiting`."""
        with ExitStack() as stack:
            for layer in sparse_layers(module).values():
                if is_absent(layer.positions):
                    stack.enter_context(_without_pattern(layer))
            absent = filter(is_absent, module.parameters())
            stack.enter_context(with_values({p: self._like(torch.empty_like(p, device="meta")) for p in absent}))
            stack.callback(cpu.stand_in.reset, cpu.stand_in.set(_NoKernels()))
            with self:
                yield

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view or any(tensor.layout != torch.strided for tensor in tensors):
            return func(*args, **kwargs)
        if not any(tensor.untyped_storage() in self._unwritten for tensor in tensors):
            return func(*args, **kwargs)
        outlines = {t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors}
        meta_args, meta_kwargs = tree_map_only(Tensor, outlines.__getitem__, (args, dict(kwargs)))
        try:
            result = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        except RuntimeError:  # the shapes of its results depend on values, or PyTorch has no rule for them
            return func(*args, **kwargs)
        # Indices and masks must be valid, whatever they are computed from.
        if not all(leaf is None or _is_inexact(leaf) for leaf in tree_leaves(result)):
            return func(*args, **kwargs)
        written = {outline: tensor for tensor, outline in outlines.items()}
        return tree_map_only(Tensor, lambda outline: self._like(outline, written.get(outline)), result)

    def _like(self, outline: Tensor, tensor: Tensor | None = None) -> Tensor:
        """`tensor` is the argument that an operation in place returns."""
        if tensor is None:
            tensor = torch.empty_strided(outline.shape, outline.stride(), dtype=outline.dtype, device="cpu")
            if tensor.numel() <= _READABLE:
                tensor.zero_()
        elif tensor.shape != outline.shape:
            tensor.resize_(outline.shape)
        self._unwritten.add(tensor.untyped_storage())
        return tensor


class _NoKernels:
    """Native kernels that are no operators of PyTorch would write to their results, unseen by a dispatch mode."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(cpu._native, name)  # type: ignore[attr-defined]
        return found if isinstance(found, type) else lambda *_: None


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


@contextmanager
def _without_pattern(layer: SparseLayer) -> Iterator[None]:
    """No kernel runs, so a plan needs only the layer's sizes."""
    grid = layer._grid
    plan = Plan(torch.empty_like(layer.positions, device="meta"), grid.out_features, grid.width, layer.block)
    vars(layer).update(_plan=lambda: plan, _planned=plan)
    try:
        yield
    finally:
        del vars(layer)["_plan"]
        layer._planned = None
