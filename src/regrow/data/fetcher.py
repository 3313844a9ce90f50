"""The data set that a `DataLoader`'s workers are given: its items are whole micro-batches, by step and index.

A batch may hold any object, so it goes to the trainer as a pickle, through the pipe that only they hold.
Its tensors go beside that in one buffer, since `DataLoader` would take a file descriptor for each.
"""

import fcntl
import gc
import io
import os
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import parent_process, reduction
from typing import Any

import cloudpickle
import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torch.utils.data._utils import worker

from regrow.base.serialization import pack, unpack
from regrow.data.batches import Batches, MicroBatch
from regrow.distributed.launch.shipping import load_shipped
from regrow.distributed.launch.signals import ParentWatch

_WORTH_SHARING = 1 << 18  # bytes: less than this goes faster through the pipe than through shared memory

Reply = Tensor | bytes


@dataclass(frozen=True)
class Fetcher(Dataset[Reply]):
    """`descriptor` holds the batches for spawned workers, since a plain pickle cannot carry a task file's classes."""

    batches: Batches
    shares_memory: bool
    descriptor: int = -1

    def __getitem__(self, address: tuple[int, int]) -> Reply:
        """The micro-batch, or what fetching it raised, packed."""
        try:
            packed = _pack_batch(self.batches.fetch(*address))
        except Exception as error:
            error.add_note(f"\nIn a loader worker:\n{''.join(traceback.format_exception(error)).rstrip()}")
            packed = pack(error)
        if self.shares_memory and len(packed) >= _WORTH_SHARING:
            with suppress(RuntimeError):  # a container may have little shared memory
                return packed.share_memory_()
        return packed.numpy().tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_worker, (reduction.DupFd(self.descriptor), self.shares_memory)


def as_it_is(reply: Any) -> Any:
    """The `collate_fn`. The default one would look inside a reply."""
    return reply


def open_reply(reply: Reply) -> MicroBatch:
    """Unpack a worker's reply. Bytes are copied so that they are aligned as PyTorch's own tensors are."""
    packed = reply if isinstance(reply, Tensor) else torch.frombuffer(bytearray(reply), dtype=torch.uint8).clone()
    outcome = unpack(packed)
    if isinstance(outcome, Exception):
        raise outcome
    structure, tensors = outcome

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Tensor:
            return tensors[index]

    return Unpickler(io.BytesIO(structure.tobytes())).load()


def start_worker(_: int) -> None:
    """Make a worker fetch just what the trainer would, and end with it."""
    worker._worker_info = None  # data that asks `get_worker_info()` would otherwise depend on the number of workers
    if (parent := parent_process()) and parent.pid:
        ParentWatch(parent.pid)  # PyTorch's own watch looks only between items, and then waits for the dead parent
    gc.freeze()  # in a fork, the trainer's garbage is not this process's to finalise
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # a progress bar's proxies may have been forked locked
    for file in psutil.Process().open_files():  # a data set's open files would have one position for all workers
        with suppress(OSError):
            if fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(file.path, os.O_RDONLY)
                os.lseek(own, os.lseek(file.fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, file.fd, inheritable=False)
                os.close(own)


def _pack_batch(batch: MicroBatch) -> Tensor:
    try:
        return _pack_with(pickle.Pickler, batch)
    except (pickle.PicklingError, AttributeError):  # a class that cannot be imported, as from a notebook, goes whole
        return _pack_with(cloudpickle.Pickler, batch)


def _pack_with(pickler: Any, batch: MicroBatch) -> Tensor:
    tensors: list[Tensor] = []

    class Pickler(pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> int | None:
            if not isinstance(item, Tensor):
                return None
            tensors.append(item)
            return len(tensors) - 1

    Pickler(structure := io.BytesIO()).dump(batch)
    return pack((np.frombuffer(structure.getbuffer(), np.uint8), tensors))


def _in_spawned_worker(inherited: Any, shares_memory: bool) -> Fetcher:
    batches, dtype = load_shipped(inherited.detach())
    torch.set_default_dtype(dtype)
    return Fetcher(batches, shares_memory)
