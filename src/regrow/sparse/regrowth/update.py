"""Prune and grow, the same on every replica. The engine drives it, and `Regrower` wraps it for any other loop."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from regrow.base.dtensor import editing, memory_of, whole
from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.seeding import generator_at
from regrow.sparse.kernels import gpu
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pattern import chunks, draw_positions
from regrow.sparse.pruning.threshold import magnitudes
from regrow.sparse.recording import Call
from regrow.sparse.regrowth.exchange import exchange
from regrow.sparse.regrowth.gradients import GrowthGradients, reduced_gradient, stacked_calls, tile_gradient
from regrow.sparse.regrowth.rules import POOLINGS, ActiveBlocks, Rule, Tile, gradient_magnitude, weight_magnitude
from regrow.sparse.regrowth.schedule import RegrowthSchedule
from regrow.sparse.selection import RunningBest, all_finite, best_positions, lowest

StateOf = Callable[[str], Mapping[str, Tensor]]
"""From a layer's name to the optimiser's tensors that are shaped like its `values`."""
Observer = Callable[[str, int, Tensor, int], None]
"""Is called with a layer's name, a tile's first row and growth scores, and the number of blocks in the whole layer."""

_ALONE = Group()
_RANKED_AT_ONCE = 2**21  # blocks; that is quicker, and takes about as much memory as two tiles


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

    `layers` are this process's, and `group` is the replicas that hold the same, or shards of it. Steps count from 0.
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
            gradients: By layer, the summed and unscaled gradient of its `values`. If the rule does not read it
                (`reads_gradient`), one number will do that is finite when the gradient is.
            state_of: By layer, its optimiser state.
            scale: The factor that the backward passes carried, such as the loss scale.
            owners: By layer, the only replica that has its gradient and state. By default all have them.
        """
        if self._rule is None:
            return {}
        mine: dict[str, Tensor | None] = {}
        for index, (name, layer) in enumerate(self._layers.items()):
            owner = index % self._group.size if owners is None else owners.get(name)
            if name not in gradients or not self._count(layer, step):
                continue
            if owner == self._group.rank or layer._sharded:  # every rank helps to gather shards
                weights, gradient = layer._gathered(layer.values), whole(gradients[name])
                state = state_of(name) if reads_gradient(self._rule) else {}
                slots = {key: layer._gathered(tensor) for key, tensor in state.items()}
                if owner == self._group.rank:
                    mine[name] = self._drop(self._rule, name, step, weights, gradient, slots)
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
            elif replicas := self._replicas(name):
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
            tensors = [layer.values, layer.values.grad, *state_of(name).values()]
            distinct = {memory_of(tensor): tensor for tensor in tensors if tensor is not None}
            with ExitStack() as stack:
                contents = [stack.enter_context(editing(tensor)) for tensor in distinct.values()]
                exchange(layer.positions, move.dropped, move.grown, contents)

    def _forget(self) -> None:
        for layer in self._layers.values():
            if layer._recorder is not None:
                layer._recorder = None
        self._gradients, self._unfiled = {}, {}

    def _count(self, layer: SparseLayer, step: int) -> int:
        active = len(layer.positions)
        return self.schedule.count(step + 1, active, layer._grid.size - active) if layer.values.requires_grad else 0

    def _drop(
        self, rule: Rule, name: str, step: int, weights: Tensor, gradient: Tensor, slots: Mapping[str, Tensor]
    ) -> Tensor | None:
        """The indices of the blocks that go, or None if anything is not finite."""
        if not all_finite(gradient):
            return None
        layer = self._layers[name]
        grid, positions, count = layer._grid, layer.positions, self._count(layer, step)
        dtype = torch.promote_types(weights.dtype, torch.float32)

        def scores_of(part: slice) -> Tensor:
            blocks = grid.clip(weights[part], positions[part])
            if not reads_gradient(rule):
                return blocks[:, 0, 0].abs().to(dtype) if grid.block == 1 else magnitudes(blocks)
            active = ActiveBlocks(
                layer=name,
                step=step,
                generator=generator_at(self._seed, "drop", step, name),
                weights=blocks,
                gradient=gradient[part],
                slots=slots,
                _grid=grid,
                _positions=positions,
            )
            return _checked(rule.drop(active), positions.shape, "drop", name)

        # A user's rule sees all blocks at once. So does a GPU, where the rounding of a sum may follow their number.
        in_chunks = weights.is_cpu and not reads_gradient(rule)
        parts = chunks(len(positions), grid.block_area) if in_chunks else [slice(0, len(positions))]
        if len(positions) <= _RANKED_AT_ONCE or len(parts) == 1:
            scores = torch.cat([scores_of(part) for part in parts])
            return lowest(scores, count).to(positions.dtype) if all_finite(scores) else None
        worst = RunningBest(count)
        for part in parts:
            if not all_finite(scores := scores_of(part)):
                return None
            worst.offer(part.start, -scores)
        return best_positions(worst.held, count, positions.dtype)

    def _replicas(self, name: str) -> list[GrowthGradients]:
        """The parts of a layer's growth gradient that this process works with, if any has one. Collective."""
        own = self._gradients.get(name)
        if self._layers[name]._sharded:
            return [own] if any(self._group.all_gather_object(bool(own))) and own is not None else []
        return list(filter(None, self._group.all_gather_object(own)))

    def _grow(
        self, grow: Callable[[Tile], Tensor], name: str, step: int, replicas: list[GrowthGradients], scale: float
    ) -> Tensor | None:
        """The positions that come, or None if a score is not finite. Collective: the replicas share out the tiles."""
        layer, group = self._layers[name], self._group
        grid, positions, count = layer._grid, layer.positions, self._count(layer, step)
        like = positions.new_empty(0, dtype=torch.promote_types(layer.values.dtype, torch.float32))
        fused = grow is gradient_magnitude and gpu.takes(layer.values) and grid.block_inputs == grid.block_outputs
        calls = stacked_calls(replicas, grid, like.device) if fused and not layer._sharded else None

        def score(turn: list[range]) -> Tensor | None:
            """Each replica scores the tile at its own index in the turn, if there are that many."""
            gradient = reduced_gradient(replicas[0], turn, group, like) if layer._sharded else None
            if group.rank >= len(turn):
                return None
            rows = turn[group.rank]
            if calls:
                outputs = calls[1][:, grid.outputs_of(rows)]
                return gpu.growth_scores(calls[0], outputs, grid.block_inputs, self._pooling) / scale
            gradient = tile_gradient(replicas, rows, like.device) if gradient is None else gradient
            tile = Tile(
                layer=name,
                step=step,
                generator=generator_at(self._seed, "grow", step, name, rows.start),
                gradient=grid.as_blocks(gradient if scale == 1 else gradient.div_(scale)),
                _grid=grid,
                _rows=rows,
                _pooling=self._pooling,
            )
            scores = tile.pool(tile.gradient.abs_()) if grow is gradient_magnitude else grow(tile)  # without a copy
            return _checked(scores, tile.gradient.shape[:2], "grow", name)

        best, finite, tiles = RunningBest(count), True, grid.tiles()
        for first in range(0, len(tiles), group.size):
            turn = tiles[first : first + group.size]
            if (scores := score(turn)) is None:
                break
            rows = turn[group.rank]
            if self.observer and finite:
                self.observer(name, rows.start, scores, grid.size)
            if finite := finite and all_finite(scores):  # it goes on regardless, since the others may need its parts
                start, stop = rows.start * grid.columns, rows.stop * grid.columns
                low, high = torch.searchsorted(positions, positions.new_tensor([start, stop]))
                best.offer(start, scores, barred=positions[low:high])
            del scores  # before the next tile is made

        if not all(group.all_gather_object(finite)):
            return None
        return best_positions(best.of_all(group), count, positions.dtype)


def reads_gradient(rule: Rule) -> bool:
    """Whether a rule may read the gradient and optimiser state of the active blocks. RigL and SET do not."""
    return rule.drop is not weight_magnitude


def _checked(scores: object, shape: torch.Size, role: str, layer: str) -> Tensor:
    """What a rule returned, as floats that hold it exactly."""
    if not isinstance(scores, Tensor) or scores.shape != shape:
        found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise InputError(
            f"the rule's {role} returned {found} for layer {layer!r}; return one score for each block, {list(shape)}"
        )
    dtype = torch.promote_types(scores.dtype, torch.float32) if scores.is_floating_point() else torch.float64
    return scores.to(dtype)
