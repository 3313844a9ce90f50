"""Tensors between two processes of one host, through shared memory.

Each direction is a ring of bytes with two counters, which are eventfds: one for what was written and one for what was
read. A process that must wait sleeps on a counter, and on a socket that hangs up when the other process ends. The
memory is a memfd, which has no name in any file system, takes no room in /dev/shm, and goes with the last process.
"""

import mmap
import os
import select
import socket
import struct
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from regrow.base.errors import LostContactError

DESCRIPTORS = 5  # the memory, and two counters for each direction

_HEADER = struct.Struct("<qq48x")  # a message's tag and length
_PARTS = 8  # the counters move in such parts of the ring, so that one process copies out while the other copies in


def make_descriptors(ring_bytes: int) -> list[int]:
    """What the two ends of a channel share."""
    memory = os.memfd_create("regrow")
    os.fchmod(memory, 0o600)
    os.ftruncate(memory, 2 * ring_bytes)
    return [memory, *(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) for _ in range(DESCRIPTORS - 1))]


class Channel:
    """One end, `side` 0 or 1. It takes over the socket and the descriptors. Only one thread may use it at a time.

    Messages with the same tag arrive in order. The tensors are contiguous and on the CPU.
    """

    def __init__(self, connection: socket.socket, descriptors: Sequence[int], side: int) -> None:
        memory, *self._counters = descriptors
        shared = memoryview(mmap.mmap(memory, 0))
        os.close(memory)
        self.ring_bytes = size = len(shared) // 2
        first_written, first_read, second_written, second_read = self._counters
        rings = (shared[:size], first_written, first_read), (shared[size:], second_written, second_read)
        self._writer, self._reader = _Writer(*rings[side], connection), _Reader(*rings[1 - side], connection)
        self._connection = connection
        self._background = ThreadPoolExecutor(1, "regrow-channel")  # its thread starts at the first use
        self._backlog: Future[None] | None = None
        self._early: dict[int, deque[Tensor]] = defaultdict(deque)

    def send(self, tag: int, tensor: Tensor) -> Future[None] | None:
        """Never waits. A thread writes what does not fit now, and `tensor` must stay as it is until that is done."""
        parts = deque([memoryview(_HEADER.pack(tag, tensor.nbytes)), _bytes_of(tensor)])
        if self._backlog is None or self._backlog.done():
            self._writer.write(parts, wait=False)
        self._backlog = self._background.submit(self._writer.write, parts, wait=True) if parts else None
        return self._backlog

    def receive(self, tag: int, into: Tensor | None = None) -> Tensor:
        """Wait for the next message with this tag, and give its bytes or put them `into` a tensor of their size."""
        early = self._early[tag].popleft() if self._early[tag] else None
        length = self._find(tag) if early is None else len(early)
        if into is None:
            return self._read(torch.empty(length, dtype=torch.uint8)) if early is None else early
        if length != into.nbytes:
            raise RuntimeError(f"another process sent {length:,} bytes where this one expected {into.nbytes:,}")
        if early is None:
            return self._read(into)
        _bytes_of(into)[:] = _bytes_of(early)
        return into

    def close(self) -> None:
        """The other end can still read what is in the ring."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # this also wakes the thread
        self._background.shutdown(cancel_futures=True)
        self._connection.close()
        for counter in self._counters:
            os.close(counter)
        del self._writer, self._reader, self._backlog  # they keep the memory mapped

    def _find(self, tag: int) -> int:
        """Read up to the content of a message with this tag, and give its length. Others are kept for later."""
        header = memoryview(bytearray(_HEADER.size))
        while True:
            self._reader.read(header)
            found, length = _HEADER.unpack(header)
            if found == tag:
                return length
            self._early[found].append(self._read(torch.empty(length, dtype=torch.uint8)))

    def _read(self, tensor: Tensor) -> Tensor:
        self._reader.read(_bytes_of(tensor))
        return tensor


class _RingEnd:
    """The bytes of a ring that this process may use. It gets more from one counter, and gives them up by the other.

    The counters' system calls also order the two processes' reads and writes of the memory, on any processor.
    """

    def __init__(self, ring: memoryview, gets: int, gives: int, connection: socket.socket, usable: int) -> None:
        self._ring, self._gets, self._gives, self._usable = ring, gets, gives, usable
        self._position, self._used, self._part = 0, 0, len(ring) // _PARTS
        self._poll = select.poll()
        for watched in (gets, connection):  # nothing is sent on the socket, so it is readable only once it hangs up
            self._poll.register(watched, select.POLLIN)

    def _next(self, most: int, *, wait: bool) -> memoryview:
        """Up to `most` bytes of the ring. Without `wait`, there may be none."""
        if not (self._usable or self._get()) and wait:
            self._poll.poll()
            if not self._get():
                raise LostContactError("another process of this host closed its end of the shared memory")
        return self._ring[self._position : self._position + min(most, self._usable, self._part)]

    def _get(self) -> int:
        try:
            self._usable = os.eventfd_read(self._gets)
        except BlockingIOError:
            return 0
        return self._usable

    def _advance(self, count: int) -> None:
        self._position = (self._position + count) % len(self._ring)
        self._usable -= count
        self._used += count
        if self._used >= self._part:
            self._give()

    def _give(self) -> None:
        if self._used:
            os.eventfd_write(self._gives, self._used)
            self._used = 0


class _Writer(_RingEnd):
    def __init__(self, ring: memoryview, written: int, read: int, connection: socket.socket) -> None:
        super().__init__(ring, read, written, connection, usable=len(ring))

    def write(self, parts: deque[memoryview], *, wait: bool) -> None:
        """Takes from `parts` what it has written."""
        while parts:
            if not parts[0]:
                parts.popleft()
            elif room := self._next(len(parts[0]), wait=wait):
                room[:], parts[0] = parts[0][: len(room)], parts[0][len(room) :]
                self._advance(len(room))
            else:
                break
        self._give()


class _Reader(_RingEnd):
    """Each end holds back less than a part, so a writer that waits for room always leaves its reader work to do."""

    def __init__(self, ring: memoryview, written: int, read: int, connection: socket.socket) -> None:
        super().__init__(ring, written, read, connection, usable=0)

    def read(self, target: memoryview) -> None:
        while target:
            content = self._next(len(target), wait=True)
            target[: len(content)] = content
            target = target[len(content) :]
            self._advance(len(content))


def _bytes_of(tensor: Tensor) -> memoryview:
    """Not by `Tensor.numpy`, after which the tensor's storage could never be resized."""
    if not tensor.is_contiguous():
        raise ValueError(f"only a contiguous tensor can pass between processes, not one of strides {tensor.stride()}")
    if not tensor.nbytes:
        return memoryview(bytearray())
    interface = {"version": 3, "shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=tensor)).data
