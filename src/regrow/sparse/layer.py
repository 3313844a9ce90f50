"""What all sparse layers share: a pattern, its weights, and the kernels' form of it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from regrow.base.deferred import value_of
from regrow.base.dtensor import assign, from_first_rank, is_sharded, keep_rows, whole
from regrow.base.errors import InputError
from regrow.sparse.copied import CopiedPositions, protect
from regrow.sparse.current_plan import TracedPlan, current_pattern_id, current_positions, enrol, fits_plan
from regrow.sparse.kernels import Plan, cpu
from regrow.sparse.pattern import BlockSize, Grid, draw_positions
from regrow.sparse.pretrained import pattern_in, wrap_save_pretrained
from regrow.sparse.recording import Recorder, recorded_weight
from regrow.sparse.sharded import (
    refuse_shard,
    remove_spare_slots,
    require_same_sharding,
    share_pattern,
    with_spare_slots,
)
from regrow.sparse.weight import DenseWeight, refuse
from regrow.sparse.zeros import occupied


class SparseLayer(nn.Module):
    """A layer that stores only some blocks of its weight.

    Attributes:
        values: The weights, `[N, outputs of a block, its inputs]`, in the order of `positions`.
        positions: A buffer of the N active blocks' sorted indices, counted row by row.
        bias: Dense, or None.
    """

    values: nn.Parameter
    bias: nn.Parameter | None
    positions: Tensor
    _grid: Grid
    _transposed = False  # whether the dense layer that this one replaced stored its weight as [in, out]
    _dense_class: type[nn.Module] | None = None  # of that layer, for `densify`
    _name = ""  # in the model that was made sparse, for messages
    _resizable = False  # whether it loads a state with another number of blocks, as gradual pruning needs
    _sharded = False  # whether FSDP holds `values`, which are then a shard or, around a pass, a gathered copy
    _spare = 0  # the rows at the end of `values` that pruning has freed under FSDP
    _recorder: Recorder | None = None
    _planned: Plan | None = None
    _is_hf_initialized = True  # or transformers would draw a `weight` for it

    def __init__(
        self, grid: Grid, density: float, bias: bool, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        nn.Module.__init__(self)  # and not the dense layer's, which makes a weight
        values = torch.empty(grid.count(density), *grid.block_shape, device=device, dtype=dtype)
        positions = values.new_empty(len(values), dtype=grid.index_dtype)
        own_bias = nn.Parameter(values.new_empty(grid.out_features)) if bias else None
        self._hold(grid, positions, nn.Parameter(values), own_bias)
        self.reset_parameters()

    @classmethod
    def _masked(
        cls, axes: Sequence[str], mask: Tensor, weight: Tensor | None, block: BlockSize, bias: bool | Tensor | None
    ) -> Self:
        if not _is_dense(mask) or mask.ndim != len(axes):
            found = f"has shape {list(mask.shape)}" if _is_dense(mask) else "is not a dense tensor"
            raise InputError(f"mask {found}; give a dense tensor of [{', '.join(axes)}]")
        if weight is not None and not (_is_dense(weight) and weight.is_floating_point()):
            raise InputError("weight is not a dense floating-point tensor; give one of the mask's shape")
        for name, given, shape in (("weight", weight, mask.shape), ("bias", bias, mask.shape[:1])):
            if isinstance(given, Tensor) and given.shape != shape:
                raise InputError(f"{name} has shape {list(given.shape)}, but the mask needs {list(shape)}")
        grid = Grid.of(mask.shape, block)
        positions = occupied(grid, mask != 0)
        if not len(positions):
            raise InputError("mask is all zeros; a layer needs at least one weight")
        if not torch.equal(grid.take(mask != 0, positions), grid.inside(positions)):
            sides = " x ".join(map(str, grid.block_shape))
            raise InputError(f"mask holds part of a {sides} block; fill its blocks, or give a smaller block")

        if weight is None:
            values = fresh_values(grid, positions.cpu(), None, torch.get_default_dtype()).to(mask.device)
        else:
            values = grid.take(weight.detach(), positions.to(weight.device))
        if bias is True:
            bias = fresh_bias(grid, None, values.dtype)
        own_bias = nn.Parameter(bias.detach().to(values, copy=True)) if isinstance(bias, Tensor) else None
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._hold(grid, positions.to(values.device), nn.Parameter(values), own_bias)
        return layer

    def _hold(self, grid: Grid, positions: Tensor, values: nn.Parameter, bias: nn.Parameter | None) -> None:
        self._grid = grid
        self.block = grid.block
        self.values = values
        self.register_parameter("bias", bias)
        self.register_buffer("positions", positions)
        self._planned = self._recorder = None
        self._key = enrol(self)
        wrap_save_pretrained()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw a new pattern, weights and bias from PyTorch's global CPU generator: under FSDP, the first rank's."""
        if self.values.is_meta:
            return
        positions = draw_positions(self._grid, len(self.positions), None)
        values = fresh_values(self._grid, positions, None, self.values.dtype)
        self.positions.copy_(from_first_rank(positions, self.values))
        assign(self.values, from_first_rank(with_spare_slots(values, self._spare), self.values))
        if self.bias is not None:
            assign(self.bias, from_first_rank(fresh_bias(self._grid, None, self.bias.dtype), self.bias))

    @torch.no_grad()
    def _shrink(self, kept: Tensor) -> None:
        """Keep only the blocks at these rising indices into `values`, which stays the same parameter.

        Whoever holds state for each weight, as an optimiser does, must `keep_rows` of it too.
        """
        values, grad = keep_rows(self.values, kept), self.values.grad
        self.values.grad = None
        if not self._sharded:
            # While an earlier graph lives, autograd expects gradients of the old shape. A new dtype makes it forget.
            other = torch.float32 if values.dtype == torch.float64 else torch.float64
            self.values.data = values.new_empty(0, dtype=other)
            self.values.data = values
        self.values.grad = None if grad is None else keep_rows(grad, kept)
        self._resize_pattern(self.positions[kept])

    def _resize_pattern(self, positions: Tensor) -> None:
        self.positions.data = positions
        self._planned = None
        if self._sharded:
            self._spare = len(self.values) - len(positions)

    def _active_values(self) -> Tensor:
        """`values` as a pass computes with them: a row for each of `positions`."""
        values = self.values
        if not self._sharded:
            return values
        if is_sharded(values):
            refuse_shard(self._name)
        return values[: -self._spare] if self._spare else values

    def _gathered(self, tensor: Tensor) -> Tensor:
        """The same rows of `values` or of a tensor like them, to be read between passes. Under FSDP, collective."""
        return whole(tensor)[: len(self.positions)]

    def forward(self, input: Tensor) -> Tensor:
        # A plan lives only in this process, so a graph that is to be saved computes with the dense weight.
        # The flag is read itself, since older versions of `torch.compile` take `is_exporting()` for true.
        if torch.compiler._is_exporting_flag or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return self._compute_densely(input)
        if not torch.compiler.is_dynamo_compiling():
            return self._compute(input, self._plan())
        if self._recorder is not None:  # a graph's backward cannot call it
            return torch.compiler.disable(SparseLayer.forward)(self, input)
        pattern_id = current_pattern_id(self._key, self.values.detach())
        shape = len(self.positions), *self._grid.block_shape
        plan = TracedPlan(pattern_id, self._grid.out_features, self._grid.width, shape)
        return self._compute(input, cast(Plan, plan))

    def _compute(self, input: Tensor, plan: Plan) -> Tensor:
        raise NotImplementedError

    def _compute_densely(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def dense_weight(self) -> Tensor:
        """The weights as a new tensor of the dense layer's shape. Gradients flow through it to `values`."""
        values = self._active_values()
        return recorded_weight(self._to_dense(values), self._grid, values, self._recorder)

    def mask(self) -> Tensor:
        """Which entries of `dense_weight()` are connections, as booleans. A connection's weight may be 0."""
        shape = len(self.positions), *self._grid.block_shape
        return self._to_dense(torch.ones(shape, dtype=torch.bool, device=self.positions.device))

    def _to_dense(self, values: Tensor) -> Tensor:
        compiling = torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag
        positions = current_positions(self._key, self._active_values().detach()) if compiling else self.positions
        return self._grid.to_dense(values, positions)

    @property
    def nonzeros(self) -> int:
        """The number of connections."""
        if self._grid.clipped and not self.positions.is_meta:
            return int(self._grid.inside(value_of(self.positions)).count_nonzero())
        return len(self.positions) * self._grid.block_area

    @property
    def weight(self) -> Any:
        """`dense_weight()` for code that expects a dense layer. It cannot be written to."""
        # The compiler would swap the operands of `DenseWeight @ x`. It drops a tensor of which only the dtype is read.
        if torch.compiler.is_compiling() and not self._transposed:
            return self.dense_weight()
        return DenseWeight(self)

    def extra_repr(self) -> str:
        density = len(self.positions) / self._grid.size
        return f"density={density:.3g}, block={self.block}, bias={self.bias is not None}"

    def _plan(self) -> Plan:
        """The kernels' form of the pattern, built from a checked copy of `positions` whenever their content changes."""
        positions, grid, plan = self.positions, self._grid, self._planned
        if positions.is_cpu:
            fits = plan is not None and plan.positions.is_cpu and cpu.equal(plan.positions, positions)
        else:
            fits = fits_plan(self)
        if plan is None or not fits:
            grid.check(positions, len(self.values) - self._spare, f"{type(self).__name__}.positions")
            plan = self._planned = None  # so that its memory is free for the new one
            with torch.inference_mode(False):  # the plan may outlive this mode
                plan = self._planned = Plan(positions.to(grid.index_dtype), grid.out_features, grid.width, self.block)
        return plan

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._spare:
            destination[f"{prefix}positions"] = with_spare_slots(self.positions, self._spare)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}weight" in state_dict and f"{prefix}values" not in state_dict:
            self._take_dense_weight(state_dict, prefix)
        spare = remove_spare_slots(state_dict, prefix, of_values=not self._sharded)
        rows, values = len(self.values), state_dict.get(f"{prefix}values")
        has_pattern = f"{prefix}positions" in state_dict
        if self._resizable and not self._sharded and isinstance(values, Tensor) and values.ndim and has_pattern:
            rows = len(values) or rows
        count = rows - spare if self._sharded else rows
        # PyTorch copies what it can before it reports a fault, which would leave values in another pattern's places.
        if isinstance(values, Tensor):
            require_same_sharding(values, self._sharded, f"{prefix}values")
        if has_pattern:
            self._grid.check(state_dict[f"{prefix}positions"], count, f"{prefix}positions")
        if f"{prefix}values" in state_dict:
            check_values(values, rows, self._grid, f"{prefix}values")
        if rows != len(self.values):
            self._shrink(torch.zeros(count, dtype=torch.int64, device=self.positions.device))
        elif has_pattern and count != len(self.positions):
            self._resize_pattern(self.positions.new_zeros(count))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _take_dense_weight(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Put `values` and `positions` in the place of a dense weight that has as many blocks as this layer."""
        weight = state_dict[f"{prefix}weight"]
        weight = weight.t() if self._transposed else weight
        if (positions := pattern_in(weight, self._grid, len(self.values), or_fewer=self._resizable)) is None:
            raise InputError(
                f"{prefix}weight is dense or has another number of blocks, so a sparse layer cannot load it; "
                "load the weights first, and then sparsify"
            )
        del state_dict[f"{prefix}weight"]
        state_dict[f"{prefix}positions"] = positions
        state_dict[f"{prefix}values"] = self._grid.take(weight, positions) + 0.0  # -0 becomes 0 again

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_planned": None, "_recorder": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._key = enrol(self)
        wrap_save_pretrained()
        protect(self.positions)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        copied = isinstance(self.positions, CopiedPositions)
        super()._apply(fn, recurse)
        if copied:  # a move to another device makes a new tensor
            protect(self.positions)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "values" and not self._sharded and is_sharded(value):  # `fully_shard` has no other hook
            share_pattern(self.positions, self.values, value, self._name)
            self._sharded = True
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, DenseWeight) and value._layer is self):  # peft assigns it to itself
            refuse(self._name)


def allow_resizing(layers: Iterable[SparseLayer]) -> None:
    """Let these layers take their sizes from the state that they load, which may be from the middle of a pruning."""
    for layer in layers:
        layer._resizable = True


def fresh_values(grid: Grid, positions: Tensor, generator: torch.Generator | None, dtype: torch.dtype) -> Tensor:
    """The dense layer's initial weights, widened so that the outputs vary as much as its do. On the CPU."""
    bound = 1 / math.sqrt(grid.in_features * grid.taps * len(positions) / grid.size)
    return grid.clip(_uniform((len(positions), *grid.block_shape), bound, generator, dtype), positions)


def fresh_bias(grid: Grid, generator: torch.Generator | None, dtype: torch.dtype) -> Tensor:
    """The dense layer's initial bias, on the CPU."""
    return _uniform((grid.out_features,), 1 / math.sqrt(grid.in_features * grid.taps), generator, dtype)


def check_values(values: object, count: int, grid: Grid, name: str) -> None:
    if not isinstance(values, Tensor) or values.shape != (count, *grid.block_shape):
        found = f"has shape {list(values.shape)}" if isinstance(values, Tensor) else "is not a tensor"
        raise InputError(
            f"{name} {found}, but the layer needs {[count, *grid.block_shape]}; "
            "it is damaged, or from a layer of another size, density or block"
        )


def _uniform(shape: tuple[int, ...], bound: float, generator: torch.Generator | None, dtype: torch.dtype) -> Tensor:
    """Drawn in fp32, so that one seed starts every precision from the same weights."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-bound, bound, generator=generator).to(dtype)


def _is_dense(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided
