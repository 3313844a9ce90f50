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
    area = tensors[0].shape[1:].numel()
    rows = [tensor[:, 0, 0] if area == 1 else tensor for tensor in tensors]  # one dimension is indexed much faster
    old, going, coming = (each.numpy(force=True) for each in (positions, dropped, grown))

    # Where each chunk starts: among the blocks as they are, those that go, those that come, and the blocks afterwards.
    starts = np.array([*(part.start for part in chunks(len(old), area)), len(old)], going.dtype)
    goes = going.searchsorted(starts)
    comes = np.concatenate([[0], coming.searchsorted(old[starts[1:-1]]), [len(coming)]])
    ends_up = starts - goes + comes

    def move(chunk: int) -> None:
        source, gone, new, target = (
            slice(*each[chunk : chunk + 2].tolist()) for each in (starts, goes, comes, ends_up)
        )
        stays = np.ones(source.stop - source.start, bool)
        stays[going[gone] - source.start] = False
        survivors = np.flatnonzero(stays)
        merged = np.concatenate([old[source][survivors], coming[new]])
        order = merged.argsort(kind="stable")  # linear on two sorted runs
        picks = torch.from_numpy(np.concatenate([survivors, np.zeros(new.stop - new.start, np.int64)])[order])
        zeros = torch.from_numpy(np.flatnonzero(order >= len(survivors)))
        positions[target] = torch.from_numpy(merged[order])
        for tensor in rows:  # an optimiser may keep its state on the host
            moved = tensor[source].index_select(0, picks.to(tensor.device))
            tensor[target] = moved.index_fill_(0, zeros.to(tensor.device), 0)

    waiting = []
    for chunk in range(len(starts) - 1):
        waiting.append(chunk)
        if ends_up[chunk + 1] <= starts[chunk + 1]:  # or else it would overwrite the next, which must move first
            while waiting:
                move(waiting.pop())
