"""Keys and values that grow in place, behind transformers' `DynamicCache`.

Its layers hold views of one tensor with room to spare. So whatever transformers does with a cache still works. Where
that replaces a view, as cropping and beam search do, the content moves to a new tensor.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from regrow.model.hub.fused.stack import Stack

_LEAST_SPARE = 32


class _Room(NamedTuple):
    memory: Tensor
    """`[layers, 2, samples, heads, capacity, head_size]`."""
    views: tuple[Tensor, ...]


_rooms: WeakKeyDictionary[Any, _Room] = WeakKeyDictionary()


def is_plain(cache: Any, depth: int) -> bool:
    """Whether it only grows, and keeps every key as it is."""
    if type(cache).__name__ != "DynamicCache" or cache.offloading:
        return False
    return len(cache.layers) in (0, depth) and all(type(layer).__name__ == "DynamicLayer" for layer in cache.layers)


def memory_for(cache: Any, stack: Stack, samples: int, past: int, length: int) -> Tensor:
    """Where the stack finds the `past` tokens, and puts `length` more."""
    held = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)] if past else []
    room, needed = _rooms.get(cache), past + length
    is_ours = room is not None and [*map(id, held)] == [*map(id, room.views)]
    if room and is_ours and room.memory.shape[2] == samples and room.memory.shape[4] >= needed:
        return room.memory
    capacity = needed + max(needed // 2 * is_ours, _LEAST_SPARE)
    shape = stack.depth, 2, samples, stack.key_heads, capacity, stack.head_size
    memory = torch.zeros(shape, dtype=torch.float32, device="cpu")
    for target, tensor in zip(memory.flatten(0, 1), held, strict=False):
        target[:, :, :past] = tensor
    return memory


def publish(cache: Any, memory: Tensor, length: int) -> None:
    """Make the cache show the first `length` tokens."""
    views = memory.narrow(4, 0, length).flatten(0, 1).unbind()
    for index, (keys, values) in enumerate(zip(views[::2], views[1::2], strict=True)):
        if index == len(cache.layers) or not cache.layers[index].is_initialized:
            cache.update(keys[:, :, :0], values[:, :, :0], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
    _rooms[cache] = _Room(memory, views)
