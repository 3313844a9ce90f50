"""What the RigL rule makes of a problem's dense gradient, in float64."""

from regrow.sparse.pattern import Grid
from regrow.sparse.regrowth.rules import Tile, gradient_magnitude


def rigl_scores(problem, pooling):
    grid = Grid(problem.plan.out_features, problem.plan.in_features, problem.plan.block)
    gradient = grid.as_blocks(problem.grad.double().T @ problem.x.double())
    tile = Tile(
        layer="", step=0, generator=None, gradient=gradient, _grid=grid, _rows=range(grid.rows), _pooling=pooling
    )
    return gradient_magnitude(tile).float()
