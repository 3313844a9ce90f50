"""One threshold over the scores of many layers, which may lie in different processes. Only counts travel.

The bits of a float that is not negative are ordered as the float is. So one histogram finds the upper half of the
threshold's bits, and another the lower half. Counts are integers, whose sum has no rounding for a layout to change.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regrow.base.group import Group

_HALF = 16  # bits
_BINS = 1 << _HALF
_HIGHEST = 2**31 - 1


def magnitudes(blocks: Tensor) -> Tensor:
    """The summed magnitude of each block."""
    return blocks.abs().sum((-2, -1), dtype=torch.promote_types(blocks.dtype, torch.float32))


def counts_above_threshold(
    scores_of: Callable[[str], Tensor], areas: Mapping[str, int], budget: int, group: Group
) -> dict[str, int]:
    """How many blocks each layer keeps, if all keep the best `budget` weights together, and each at least one block.

    Ties go to the first layer by name. Every member of the group calls it, and gets the counts of all layers.

    Args:
        scores_of: A layer's scores, one for each block and none negative. Only one layer's are held at a time.
        areas: The weights in a block, for each layer that this process holds. Blocks compete by their score per weight.
        budget: The weights to keep, which is rounded up to whole blocks.
        group: The processes that hold the other layers.
    """
    earlier = {name for names in group.all_gather_object(list(areas))[: group.rank] for name in names}
    mine = {name: area for name, area in areas.items() if name not in earlier}

    def keys_of(name: str) -> NDArray[np.int32]:
        keys = (scores_of(name).flatten().float() / mine[name]).abs_().numpy(force=True).view(np.int32)
        keys[keys.argmax()] = _HIGHEST
        return keys

    def last_bin(upper: int | None, wanted: int) -> tuple[int, int]:
        """The bin in which the wanted weights end, and how many of its own are wanted."""
        weights = np.zeros(_BINS, np.int64)
        for name, area in mine.items():
            keys = keys_of(name)
            digits = keys >> _HALF if upper is None else keys[keys >> _HALF == upper] % _BINS
            weights += area * np.bincount(digits, minlength=_BINS)
        weights = torch.stack(group.all_gather_object(torch.from_numpy(weights))).sum(0).numpy()
        at_least = weights[::-1].cumsum()[::-1]
        found = max(int(np.count_nonzero(at_least >= wanted)) - 1, 0)
        return found, wanted - int(at_least[found] - weights[found])

    upper, left = last_bin(None, budget)
    lower, left = last_bin(upper, left)
    threshold, tallies = upper << _HALF | lower, {}
    for name, area in mine.items():
        keys = keys_of(name)
        tallies[name] = area, int(np.count_nonzero(keys > threshold)), int(np.count_nonzero(keys == threshold))

    counts = {}
    for name, (area, above, tied) in sorted(item for part in group.all_gather_object(tallies) for item in part.items()):
        taken = min(tied, max(-(-left // area), 0))
        counts[name], left = max(above + taken, 1), left - taken * area
    return counts
