"""What one layer keeps when `sparsify` cuts it. For a layer whose weights are absent, that is deferred as well."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regrow.base.deferred import Make, defer, is_absent, placeholder, value_of, values_of
from regrow.base.errors import InputError
from regrow.base.seeding import generator_at
from regrow.sparse.conversion import convert, is_transposed, shape_of
from regrow.sparse.deferred import convert_later
from regrow.sparse.layer import SparseLayer, fresh_bias, fresh_values
from regrow.sparse.pattern import BlockSize, Grid, draw_positions
from regrow.sparse.pruning.threshold import magnitudes
from regrow.sparse.selection import RunningBest, all_finite, best_positions
from regrow.sparse.zeros import KEEPING_ZEROS, has_many_zeros


class Cut(NamedTuple):
    """What a layer keeps. `bias` is for one on the meta device."""

    name: str
    grid: Grid
    positions: Tensor
    values: Tensor
    bias: Tensor | None = None

    @classmethod
    def later(cls, name: str, grid: Grid, count: int, dtype: torch.dtype, make: Make) -> "Cut":
        positions, values = placeholder([count], grid.index_dtype), placeholder([count, *grid.block_shape], dtype)
        defer([positions, values], make)
        return cls(name, grid, positions, values)

    def apply(self, module: nn.Module) -> None:
        if is_absent(self.values):
            make = partial(values_of, self.positions, self.values)
            convert_later(module, self.name, self.grid, len(self.positions), make)
        else:
            convert(module, *self)


def cut_dense(module: Any, name: str, share: float, block: BlockSize, init: str, seed: int | None) -> Cut:
    """At random for `fresh`, and otherwise by magnitude."""
    stored, transposed, grid = module.weight, is_transposed(module), Grid.of(shape_of(module), block)
    count, dtype, waits = grid.count(share), stored.dtype, is_absent(stored)
    if waits and seed is None:  # each time that it is made, it must come out the same
        seed = int(torch.randint(2**62, (), device="cpu"))

    def generator() -> torch.Generator | None:
        return None if seed is None else generator_at(seed, "sparsify", name)

    def weight() -> Tensor:
        return value_of(stored).T if transposed else value_of(stored)

    def drawn(source: torch.Generator | None) -> tuple[Tensor, Tensor]:
        positions = draw_positions(grid, count, source)
        return positions, fresh_values(grid, positions, source, dtype)

    def largest() -> tuple[Tensor, Tensor]:
        positions = _largest_blocks(dense := weight(), grid, count, generator(), name)
        values = grid.take(dense, positions)
        if init in KEEPING_ZEROS:
            _require_whole_blocks(grid, positions, values, name)
        return positions, values

    if init == "fresh" and waits:
        return Cut.later(name, grid, count, dtype, lambda: drawn(generator()))
    if init == "fresh":
        source = generator()
        return Cut(name, grid, *drawn(source), fresh_bias(grid, source, dtype) if stored.is_meta else None)
    if waits and (nonzero := int(dense_scores(weight(), grid, name).count_nonzero())):
        return Cut.later(name, grid, min(count, nonzero), dtype, largest)
    return Cut(name, grid, *largest())


def cut_sparse(layer: SparseLayer, name: str, count: int, block: BlockSize) -> Cut:
    """The `count` largest of a sparse layer's blocks."""
    if block not in (1, layer.block):
        raise InputError(
            f"layer {name!r} has blocks of {layer.block}, and keeps them; leave out block={block}, "
            "or call regrow.densify(model) first"
        )
    grid, stored = layer._grid, (layer.positions, layer.values)

    def largest() -> tuple[Tensor, Tensor]:
        positions, values = values_of(*stored)
        best = RunningBest(count)
        best.offer(0, sparse_scores(positions, values, grid, name))
        kept = best_positions(best.held, count).to(values.device)
        return positions[kept], values[kept]

    if is_absent(layer.values):
        return Cut.later(name, grid, count, layer.values.dtype, largest)
    return Cut(name, grid, *largest())


def dense_scores(weight: Tensor, grid: Grid, name: str) -> Tensor:
    """The summed magnitude of each block."""
    _require_magnitudes(weight, name)
    return torch.cat([magnitudes(grid.as_blocks(weight[grid.outputs_of(rows)])) for rows in grid.tiles()])


def sparse_scores(positions: Tensor, values: Tensor, grid: Grid, name: str) -> Tensor:
    values = grid.clip(values, positions)
    _require_magnitudes(values, name)
    return magnitudes(values)


def _largest_blocks(weight: Tensor, grid: Grid, count: int, generator: torch.Generator | None, name: str) -> Tensor:
    """At most `count` positions. A block of zeros was pruned before, and does not become a connection again."""
    _require_magnitudes(weight, name)
    best, nonzero = RunningBest(count), 0
    for rows in grid.tiles():
        sizes = magnitudes(grid.as_blocks(weight[grid.outputs_of(rows)]))
        best.offer(rows.start * grid.columns, sizes)
        nonzero += int(sizes.count_nonzero())
    # In a layer that starts at zero all blocks tie, and the first ones would serve only its first outputs.
    positions = best_positions(best.held, min(count, nonzero)) if nonzero else draw_positions(grid, count, generator)
    return positions.to(weight.device, grid.index_dtype)


def _require_magnitudes(weight: Tensor, name: str) -> None:
    if weight.is_meta or not all_finite(weight):
        fault = "is on the meta device" if weight.is_meta else "has weights that are not finite"
        raise InputError(f"layer {name!r} {fault}, so none are the largest; load its weights, or give init='fresh'")


def _require_whole_blocks(grid: Grid, positions: Tensor, values: Tensor, name: str) -> None:
    if grid.block != 1 and values.any() and has_many_zeros(values[grid.inside(positions)]):
        raise InputError(
            f"the zeros of layer {name!r} do not lie in whole blocks of {grid.block}, so they would fill in; "
            "give a smaller block"
        )
