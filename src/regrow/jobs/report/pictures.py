"""Pictures of a pattern. They are counted from its positions, so no layer is ever held densely."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from regrow.sparse.pattern import Grid

COLOURS = ("#14122b", "#3b2a72", "#8a3a86", "#d9596a", "#fb9d59", "#fdf0b0")
"""From the fewest connections to the most."""

_LEVELS = 16
_SIDE = 128

Cells = NDArray[np.float64]


@dataclass(frozen=True)
class Pattern:
    grid: Grid
    positions: NDArray[np.int64]

    @property
    def nonzeros(self) -> int:
        return int(self.per_input().sum())

    def binned(self) -> Cells:
        """The share of blocks that is active in each cell of the matrix, which has up to 128 cells a side."""
        rows, columns = np.divmod(self.positions, self.grid.columns)
        heights, widths = (_pieces(length, -(-length // _SIDE)) for length in (self.grid.rows, self.grid.columns))
        cells = rows // heights[0] * len(widths) + columns // widths[0]
        areas = np.outer(heights, widths)
        return np.bincount(cells, minlength=areas.size).reshape(areas.shape) / areas

    def per_input(self) -> Cells:
        """The connections of each input feature, or of each channel at each tap of a convolution."""
        grid = self.grid
        rows, columns = np.divmod(self.positions, grid.columns)
        counts = np.bincount(columns, _pieces(grid.out_features, grid.block_outputs)[rows], grid.columns)
        return counts.astype(np.float64).repeat(np.tile(_pieces(grid.in_features, grid.block_inputs), grid.taps))


def as_png(cells: Cells, brightest: float) -> str:
    """A `data:` address of a picture with a pixel for each cell."""
    image = Image.fromarray(np.rint(cells / brightest * (_LEVELS - 1)).astype(np.uint8))
    stops = np.array([list(bytes.fromhex(colour[1:])) for colour in COLOURS])
    ramp = [np.interp(np.linspace(0, len(stops) - 1, _LEVELS), range(len(stops)), channel) for channel in stops.T]
    image.putpalette(np.column_stack(ramp).astype(np.uint8).tobytes())
    file = io.BytesIO()
    image.save(file, "png", bits=4)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _pieces(length: int, size: int) -> NDArray[np.int64]:
    """The sizes of the pieces when a length is cut every `size`."""
    return np.minimum(size, length - np.arange(0, length, size))
