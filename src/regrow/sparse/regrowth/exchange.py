"""Exchanging some of a layer's blocks for others, in place and a chunk at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from regrow.sparse.pattern import chunks


def exchange(positions: Tensor, dropped: Tensor, grown: Tensor, tensors: Sequence[Tensor]) -> None:
    """Put the positions `grown` in place of the blocks at the indices `dropped`. Both rise, as `positions` do.

    Each of `tensors` has a row for each block. Survivors take their rows along, and grown blocks get zeros.
    """
    area = tensors[0][0].numel()
    # One dimension is indexed much faster.
    rows = [positions, *(tensor[:, 0, 0] if area == 1 else tensor for tensor in tensors)]
    parts, dropped = chunks(len(positions), area), dropped.cpu()

    survivors = 0
    for part in parts:  # they close up
        stays = _others(dropped[_within(dropped, part)], part)
        for tensor in rows:  # an optimiser may keep its state on the host
            tensor[survivors : survivors + len(stays)] = tensor[part].index_select(0, stays.to(tensor.device))
        survivors += len(stays)

    landing = torch.empty(len(grown), dtype=positions.dtype, device="cpu")
    for part in chunks(len(grown)):
        behind = torch.searchsorted(positions[:survivors], grown[part]).cpu()
        landing[part] = behind + torch.arange(part.start, part.stop, device="cpu")

    for part in reversed(parts):  # and spread out again, from the end, so that no row is overwritten before it is read
        new = _within(landing, part)
        places = _others(landing[new], part)
        for tensor in rows:
            moving = tensor[part.start - new.start : part.stop - new.stop].clone()
            tensor[part].zero_().index_copy_(0, places.to(tensor.device), moving)
        positions.index_copy_(0, landing[new].to(positions.device, torch.int64), grown[new])


def _within(rising: Tensor, part: slice) -> slice:
    return slice(*torch.searchsorted(rising, rising.new_tensor([part.start, part.stop])).tolist())


def _others(indices: Tensor, part: slice) -> Tensor:
    """The indices of a chunk that are not among these, counted from its start."""
    other = np.ones(part.stop - part.start, bool)
    other[indices.numpy() - part.start] = False
    return torch.from_numpy(np.flatnonzero(other))
