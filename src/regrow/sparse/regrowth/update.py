"""Prune and grow, the same on every replica. The engine drives it, and `Regrower` wraps it for any other loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.seeding import generator_at
from regrow.sparse.kernels import gpu
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pattern import draw_positions, exchange
from regrow.sparse.recording import Call
from regrow.sparse.regrowth.gradients import GrowthGradients, stacked_calls, tile_gradient
from regrow.sparse.regrowth.rules import POOLINGS, ActiveBlocks, Rule, Tile, gradient_magnitude
from regrow.sparse.regrowth.schedule import RegrowthSchedule
from regrow.sparse.selection import RunningBest, all_finite, best_positions, lowest

StateOf = Callable[[str], Mapping[str, Tensor]]
"""From a layer's name to the optimiser's tensors that are shaped like its `values`."""
Observer = Callable[[str, int, Tensor, int], None]
"""Is called with a layer's name, a tile's first row and growth scores, and the number of blocks in the whole layer."""

_ALONE = Group()


@dataclass(frozen=True)
class Move:
    """One layer's regrowth: the indices into `values` that go, the positions that come, and how many blocks it has."""

    dropped: Tensor
    grown: Tensor
    active: int

    @property
    def moved(self) -> int:
        return len(self.grown)


class Regrowth:
    """A step goes: `arm`, `collect` after each backward pass, the update and, if it is `due`, `propose` and `apply`.

    `layers` are this process's, and `group` is the replicas that hold the same. Steps count from 0.
    """

    def __init__(
        self,
        layers: Mapping[str, SparseLayer],
        rule: Rule | None,
        schedule: RegrowthSchedule,
        *,
        pooling: str = "sum",
        seed: int = 0,
        group: Group = _ALONE,
    ) -> None:
        if pooling not in POOLINGS:
            raise InputError(f"pooling is {pooling!r}; choose from {', '.join(POOLINGS)}")
        self._layers = dict(layers)
        self._rule = rule
        self.schedule = schedule
        self.observer: Observer | None = None
        self._pooling = pooling
        self._seed = seed
        self._group = group
        self._gradients: dict[str, GrowthGradients] = {}
        self._unfiled: dict[str, list[Call]] = {}

    def due(self, step: int) -> bool:
        """Whether this step ends with a regrowth."""
        return self._rule is not None and self.schedule.due(step + 1)

    def arm(self, step: int, *, micro: int | None = None) -> None:
        """Get ready for a step's first forward pass. With `micro`, all that follows is collected under that index."""
        self._forget()
        if not self.due(step) or self._rule is None or self._rule.grow == "random":
            return
        for name, layer in self._layers.items():
            if self._count(layer, step):
                gradients = self._gradients[name] = GrowthGradients(layer._grid)
                calls = self._unfiled[name] = []
                layer._recorder = calls.append if micro is None else partial(gradients.add, micro)

    def collect(self, micro: int) -> None:
        """File the backward passes since the last call under this global micro-batch index."""
        for name, calls in self._unfiled.items():
            while calls:
                self._gradients[name].add(micro, calls.pop(0))

    @torch.no_grad()
    def propose(
        self,
        step: int,
        gradients: Mapping[str, Tensor],
        state_of: StateOf,
        *,
        scale: float = 1.0,
        owners: Mapping[str, int] | None = None,
    ) -> dict[str, Move] | None:
        """The moves that end this step, or None if a gradient or score is not finite. Collective; changes nothing.

        A layer has no move if it is frozen, is full, or had no gradient in this step.

        Args:
            step: The step whose update has been made.
            gradients: By layer, the summed and unscaled gradient of its `values`.
            state_of: By layer, its optimiser state.
            scale: The factor that the backward passes carried, such as the loss scale.
            owners: By layer, the only replica that has its gradient and state. By default all have them.
        """
        if self._rule is None:
            return {}
        mine: dict[str, Tensor | None] = {}
        for index, (name, layer) in enumerate(self._layers.items()):
            owner = index % self._group.size if owners is None else owners.get(name)
            if owner == self._group.rank and name in gradients and self._count(layer, step):
                mine[name] = self._drop(self._rule, name, step, gradients[name], state_of(name))
        drops = {name: dropped for part in self._group.all_gather_object(mine) for name, dropped in part.items()}

        moves = {}
        for name, layer in self._layers.items():
            if name not in drops:
                continue
            if (dropped := drops[name]) is None:
                return None
            grown: Tensor | None
            if self._rule.grow == "random":
                generator = generator_at(self._seed, "grow", step, name)
                grown = draw_positions(layer._grid, len(dropped), generator, taken=layer.positions)
            elif replicas := list(filter(None, self._group.all_gather_object(self._gradients.get(name)))):
                grown = self._grow(self._rule.grow, name, step, replicas, scale)
            else:
                continue
            if grown is None:
                return None
            moves[name] = Move(dropped.to(layer.positions.device), grown.to(layer.positions), len(layer.positions))
        return moves

    @torch.no_grad()
    def apply(self, moves: Mapping[str, Move], state_of: StateOf) -> None:
        """Make the moves, in place. A grown block starts at 0 in every tensor, and survivors take theirs along."""
        self._forget()
        for name, move in moves.items():
            layer = self._layers[name]
            positions, sources = exchange(layer.positions, move.dropped, move.grown)
            layer.positions.copy_(positions)
            tensors = [layer.values, layer.values.grad, *state_of(name).values()]
            for tensor in {tensor.data_ptr(): tensor for tensor in tensors if tensor is not None}.values():
                flat = tensor[:, 0, 0] if layer.block == 1 else tensor  # one dimension is indexed much faster
                flat.index_fill_(0, move.dropped.to(flat.device), 0)  # an optimiser may keep its state on the host
                flat.copy_(flat.index_select(0, sources.to(flat.device)))

    def _forget(self) -> None:
        for layer in self._layers.values():
            if layer._recorder is not None:
                layer._recorder = None
        self._gradients, self._unfiled = {}, {}

    def _count(self, layer: SparseLayer, step: int) -> int:
        active = len(layer.positions)
        return self.schedule.count(step + 1, active, layer._grid.size - active) if layer.values.requires_grad else 0

    def _drop(self, rule: Rule, name: str, step: int, gradient: Tensor, state: Mapping[str, Tensor]) -> Tensor | None:
        """The indices of the blocks that go, or None if anything is not finite."""
        if not all_finite(gradient):
            return None
        layer = self._layers[name]
        active = ActiveBlocks(
            layer=name,
            step=step,
            generator=generator_at(self._seed, "drop", step, name),
            weights=layer._grid.clip(layer.values.detach(), layer.positions),
            gradient=gradient,
            slots=state,
            _grid=layer._grid,
            _positions=layer.positions,
        )
        scores = _checked(rule.drop(active), layer.positions.shape, "drop", name)
        return lowest(scores, self._count(layer, step)) if all_finite(scores) else None

    def _grow(
        self, grow: Callable[[Tile], Tensor], name: str, step: int, replicas: list[GrowthGradients], scale: float
    ) -> Tensor | None:
        """The positions that come, or None if a score is not finite. Collective: the replicas share out the tiles."""
        layer, group = self._layers[name], self._group
        grid, count = layer._grid, self._count(layer, step)

        def score(rows: range) -> Tensor:
            gradient = tile_gradient(replicas, rows, layer.values.device)
            tile = Tile(
                layer=name,
                step=step,
                generator=generator_at(self._seed, "grow", step, name, rows.start),
                gradient=grid.as_blocks(gradient if scale == 1 else gradient / scale),
                _grid=grid,
                _rows=rows,
                _pooling=self._pooling,
            )
            return _checked(grow(tile), tile.gradient.shape[:2], "grow", name)

        best, finite = RunningBest(count), True
        fused = grow is gradient_magnitude and gpu.takes(layer.values) and grid.block_inputs == grid.block_outputs
        calls = stacked_calls(replicas, grid, layer.values.device) if fused else None
        for rows in grid.tiles()[group.rank :: group.size]:
            if calls:
                outputs = calls[1][:, grid.outputs_of(rows)]
                scores = gpu.growth_scores(calls[0], outputs, grid.block_inputs, self._pooling) / scale
            else:
                scores = score(rows)
            if self.observer:
                self.observer(name, rows.start, scores, grid.size)
            if not (finite := all_finite(scores)):
                break
            start, stop = rows.start * grid.columns, rows.stop * grid.columns
            first, last = torch.searchsorted(layer.positions, layer.positions.new_tensor([start, stop]))
            best.offer(start, scores, barred=layer.positions[first:last])

        found = group.all_gather_object((finite, best.held))
        if not all(finite for finite, _ in found):
            return None
        return best_positions((run for _, held in found for run in held), count)


def _checked(scores: object, shape: torch.Size, role: str, layer: str) -> Tensor:
    """What a rule returned, as floats that hold it exactly."""
    if not isinstance(scores, Tensor) or scores.shape != shape:
        found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise InputError(
            f"the rule's {role} returned {found} for layer {layer!r}; return one score for each block, {list(shape)}"
        )
    dtype = torch.promote_types(scores.dtype, torch.float32) if scores.is_floating_point() else torch.float64
    return scores.to(dtype)
