"""Running a job as one process of its world: joining the others, forming the groups, and leaving things as found."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from regrow.base.channel import Channel
from regrow.base.errors import Interrupted
from regrow.base.group import Group
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.heartbeat import OnSilence, exit_at_once, heartbeats
from regrow.distributed.launch.launchers import Launcher, meeting_place
from regrow.distributed.launch.local_channels import local_channels
from regrow.distributed.launch.rendezvous import ARRIVAL, is_loopback, meet
from regrow.distributed.launch.reports import lost_contact
from regrow.distributed.topology import Topology

T = TypeVar("T")

# A slow peer may take hours. One that dies closes its connections, and one that vanishes misses its heartbeats.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def run_alone(job: Callable[[Topology], T], layout: LayoutSection, threads: int) -> T:
    with _thread_count(threads):
        return job(Topology(stage_processes=layout.stage_processes))


def run_as_worker(
    job: Callable[[Topology], T],
    layout: LayoutSection,
    threads: int,
    store: Path,
    rank: int,
    size: int,
    on_silence: OnSilence,
) -> T:
    """As one of the supervisor's processes, which meet through a file and listen on loopback only."""
    if size == 1:
        return run_alone(job, layout, threads)
    os.environ.update(dict.fromkeys(_INTERFACES, _LOOPBACK_INTERFACE))
    with _default_group(dist.FileStore(str(store), size), rank, size):
        return run_in_default_group(job, layout, threads, on_silence)


def run_under(launcher: Launcher, job: Callable[[Topology], T], layout: LayoutSection, threads: int) -> T:
    """As one of a launcher's processes."""
    host, port = meeting_place(launcher)
    with ExitStack() as stack:
        if launcher.local_size == launcher.size or is_loopback(host):
            for variable in set(_INTERFACES) - os.environ.keys():
                os.environ[variable] = _LOOPBACK_INTERFACE
                stack.callback(os.environ.pop, variable)
        stack.enter_context(_default_group(meet(launcher, host, port), launcher.rank, launcher.size))
        return run_in_default_group(job, layout, threads)


def run_in_default_group(
    job: Callable[[Topology], T], layout: LayoutSection, threads: int, on_silence: OnSilence = exit_at_once
) -> T:
    """Among the processes of `torch.distributed`'s default group. All return rank 0's value, once all have finished."""
    try:
        with _topology(layout, on_silence) as topology, _thread_count(threads):
            try:
                return topology.world.broadcast(job(topology))
            except Interrupted:
                # Launchers kill the rest when one exits, and the writer may still be saving.
                topology.world.all_gather_object(None)
                raise
    except RuntimeError as error:
        if lost := lost_contact(error):  # a traceback from every peer would bury the one that matters
            raise lost from error
        raise


@contextmanager
def _default_group(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    excepthook = sys.excepthook  # PyTorch wraps it anew at each initialisation
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=ARRIVAL)
    try:
        if dist.group.WORLD is not None:
            dist.group.WORLD.set_timeout(_COLLECTIVE_TIMEOUT)
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook


@contextmanager
def _topology(layout: LayoutSection, on_silence: OnSilence) -> Iterator[Topology]:
    """The job's own groups, since the default one may be a caller's, with another back end and a short timeout."""
    rank, size, depth = dist.get_rank(), dist.get_world_size(), len(set(layout.stage_processes))
    # Tensors on a GPU go by NCCL, which connects only when the first of them does.
    backend = "cpu:gloo,cuda:nccl" if dist.is_nccl_available() and torch.cuda.is_available() else "gloo"
    with ExitStack() as stack:
        with _batch_scheduling():
            heartbeat_group = Group.of(dist.new_group(timeout=ARRIVAL, backend="gloo"))
        stack.callback(dist.destroy_process_group, heartbeat_group.handle)
        hosts = heartbeat_group.all_gather_object(host := socket.gethostname())
        stack.enter_context(heartbeats(heartbeat_group, hosts, layout.timeout, on_silence))

        channels: dict[int, Channel] = {}
        numbers = count()

        def new_group(partition: list[range]) -> Group:
            """This process's part of the world. Every process has to take part in making every group."""
            if len(partition) == size:
                return Group()
            with _batch_scheduling():
                handles = {
                    ranks: dist.new_group(list(ranks), _COLLECTIVE_TIMEOUT, backend=backend) for ranks in partition
                }
            members, mine = next((ranks, handle) for ranks, handle in handles.items() if rank in ranks)
            stack.callback(dist.destroy_process_group, mine)
            if backend != "gloo":
                stack.enter_context(_aborted_on_failure(mine))
            local = {place: channels[member] for place, member in enumerate(members) if member in channels}
            return replace(Group.of(mine), channels=local, number=next(numbers))

        world = new_group([range(size)])
        channels = stack.enter_context(local_channels(world, hosts))
        world = replace(world, channels=channels)
        replicas = new_group([range(process, size, depth) for process in range(depth)])
        pipeline = new_group([range(first, first + depth) for first in range(0, size, depth)])
        yield Topology(world, replicas, pipeline, layout.stage_processes, hosts.count(host), hosts[:rank].count(host))


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """On Linux, a thread that is started inside gets SCHED_BATCH, so it does not preempt another when it wakes.

    Gloo's socket thread spins on a lock that senders hold. If it has displaced one, it spins for a whole time slice,
    and where no core is spare every message then takes milliseconds.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def _aborted_on_failure(group: dist.ProcessGroup) -> Iterator[None]:
    """Destroying an NCCL group waits for its peers, which may know nothing of this process's failure."""
    try:
        yield
    except Interrupted:
        raise
    except BaseException:
        group.abort()
        raise


@contextmanager
def _thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
