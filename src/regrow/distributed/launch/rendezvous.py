"""How the processes that a launcher started find each other."""

import os
import socket
import time
import uuid
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from regrow.base.errors import RunError
from regrow.distributed.launch.launchers import LOOPBACK, Launcher

ARRIVAL = timedelta(minutes=30)
_POLL_SECONDS = 0.01


def is_loopback(host: str) -> bool:
    return host in ("localhost", LOOPBACK)


def meet(launcher: Launcher, host: str, port: int) -> dist.Store:
    """A store that all processes of the job share, and that no earlier job or attempt has written to."""
    if launcher.local_size == launcher.size and not _launcher_serves():
        host = LOOPBACK  # a job on one host opens no port to the network
    try:
        store = _connect(host, port, serve=launcher.rank == 0 and not _launcher_serves())
        name = _answer_with_name(store, launcher.size) if launcher.rank == 0 else _ask_for_name(store, launcher.rank)
    except (OSError, dist.DistError) as error:
        raise RunError(
            f"the {launcher.size} processes of {launcher.name} could not meet at {host}:{port} ({error}); "
            "set MASTER_ADDR to the host of rank 0 and MASTER_PORT to a free port there"
        ) from error
    return dist.PrefixStore(name, store)


def _launcher_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@cache  # kept for the life of the process: a later job's peers could otherwise reach a server that is about to close
def _connect(host: str, port: int, serve: bool) -> dist.Store:
    # Left to itself, the store listens on every interface.
    listener = socket.create_server((LOOPBACK, port)).detach() if serve and is_loopback(host) else None
    return dist.TCPStore(
        LOOPBACK if listener else host,
        port,
        is_master=serve,
        timeout=ARRIVAL,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


# torchrun's store outlives restarts, with the addresses of dead processes in it, and its count of restarts can differ
# between hosts. So rank 0 draws a random prefix for this attempt's keys. Each other rank asks for it under a random key
# of its own, and so cannot read an earlier attempt's answer.


def _answer_with_name(store: dist.Store, size: int) -> str:
    name = f"regrow/{uuid.uuid4().hex}"
    deadline = time.monotonic() + ARRIVAL.total_seconds()
    while missing := [rank for rank in range(1, size) if not store.check([f"{name}/arrived/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {missing} did not come")
        for rank in missing:
            if store.check([f"regrow/request/{rank}"]):
                store.set(store.get(f"regrow/request/{rank}").decode(), name)
        time.sleep(_POLL_SECONDS)
    return name


def _ask_for_name(store: dist.Store, rank: int) -> str:
    reply = f"regrow/{uuid.uuid4().hex}"
    store.set(f"regrow/request/{rank}", reply)
    name = store.get(reply).decode()
    store.set(f"{name}/arrived/{rank}", "")
    return name
