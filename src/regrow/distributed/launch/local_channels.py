"""Setting up shared memory between each two processes of a host.

They hand each other its descriptors over Unix sockets. A socket's name is random and in no file system, it listens
only during the set-up, and both ends check that the other belongs to the same user.
"""

import logging
import os
import socket
import struct
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from regrow.base.channel import DESCRIPTORS, Channel, make_descriptors
from regrow.base.group import Group

log = logging.getLogger("regrow")

# Only Linux has them, and a Python that was built for an old C library lacks them there too.
_HAS_SYSTEM_CALLS = hasattr(os, "memfd_create") and hasattr(os, "eventfd")
_MOST_PROCESSES = 64  # each channel holds six descriptors, and a process may often have only 1,024
_ALL_RINGS = 8 << 20  # bytes that a process writes to, shared out among its peers
_SMALLEST_RING, _LARGEST_RING = 256 << 10, 2 << 20
_RANK = struct.Struct("<q")
_CREDENTIALS = struct.Struct("iII")  # process, user and group


@contextmanager
def local_channels(world: Group, hosts: Sequence[str]) -> Iterator[dict[int, Channel]]:
    """A channel to every other process of this host, by rank. All of `world` enter, and `hosts` has each one's host.

    Where a host's processes cannot all reach each other so, as from separate containers, none of them gets any.
    """
    peers = [rank for rank, host in enumerate(hosts) if host == hosts[world.rank] and rank != world.rank]
    name = f"\0regrow-{uuid.uuid4().hex}"
    names = world.all_gather_object(name)
    connections: dict[int, socket.socket] = {}
    channels: dict[int, Channel] = {}
    working = _HAS_SYSTEM_CALLS and 0 < len(peers) < _MOST_PROCESSES

    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))

        def listen() -> None:
            listener.bind(name)
            listener.listen(2 * _MOST_PROCESSES)

        def connect() -> None:
            for peer in peers:
                if peer < world.rank:
                    connections[peer] = stack.enter_context(socket.socket(socket.AF_UNIX))
                    _introduce(connections[peer], names[peer], world.rank)

        def accept() -> None:
            connections.update((rank, stack.enter_context(each)) for rank, each in _callers(listener))
            if sorted(connections) != peers:
                raise ConnectionError(f"ranks {sorted(connections)} connected, and not {peers}")

        def share() -> None:
            ring_bytes = min(max(_ALL_RINGS >> (len(peers) - 1).bit_length(), _SMALLEST_RING), _LARGEST_RING)
            for peer in peers:  # all go up the ranks, so no two wait for each other
                channels[peer] = _open(connections[peer], ring_bytes, side=int(peer < world.rank))
                stack.callback(channels[peer].close)

        for step in (listen, connect, accept, share):
            try:
                if working:
                    step()
            except OSError as error:
                log.debug("This host's processes use gloo, since they cannot share memory: %s", error)
                working = False
                stack.close()  # a peer that waits on a socket then fails too
            everyone = world.all_gather_object(working)
            working &= all(everyone[peer] for peer in peers)
        listener.close()
        if not working:
            stack.close()
        yield channels if working else {}


def _introduce(connection: socket.socket, name: str, rank: int) -> None:
    connection.setblocking(False)  # a listener whose queue strangers have filled then refuses at once
    connection.connect(name)
    connection.setblocking(True)
    if not _is_same_user(connection):
        raise PermissionError("a process of the job belongs to another user")
    connection.sendall(_RANK.pack(rank))


def _callers(listener: socket.socket) -> Iterator[tuple[int, socket.socket]]:
    """Those of this user who have connected and given their rank."""
    listener.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            connection, _ = listener.accept()
            if _is_same_user(connection):
                yield _RANK.unpack(connection.recv(_RANK.size, socket.MSG_DONTWAIT))[0], connection
            else:
                connection.close()


def _is_same_user(connection: socket.socket) -> bool:
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return user == os.geteuid()


def _open(connection: socket.socket, ring_bytes: int, side: int) -> Channel:
    """Side 0 makes the memory, and waits until side 1 has it, since Linux limits the descriptors that are under way."""
    connection.setblocking(True)
    with ExitStack() as on_failure:
        descriptors = socket.recv_fds(connection, 1, DESCRIPTORS)[1] if side else make_descriptors(ring_bytes)
        for descriptor in descriptors:
            on_failure.callback(os.close, descriptor)
            os.set_inheritable(descriptor, False)
        if side:
            done = len(descriptors) == DESCRIPTORS and connection.send(b".")
        else:
            done = socket.send_fds(connection, [b"."], descriptors) and len(connection.recv(1))
        if not done:
            raise ConnectionError("the descriptors of the shared memory did not arrive")
        channel = Channel(connection, descriptors, side)
        on_failure.pop_all()
    return channel
