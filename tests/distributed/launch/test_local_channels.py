import errno
import os
import signal
import socket
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import regrow
from regrow.base.errors import LostContactError, RunError
from regrow.config.layout import LayoutSection
from regrow.distributed.gradient_sums import GradientSums
from regrow.distributed.launch.local_channels import local_channels
from regrow.distributed.launch.reports import lost_contact
from regrow.distributed.launch.start import run_on_layout
from regrow.distributed.mailbox import Mailbox

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="other systems use gloo")]

LARGE = 3_000_001  # elements: several times any ring
FAULTS = {
    "no Unix socket may listen": ("socket.socket.bind", {"side_effect": PermissionError()}),
    "another container": ("socket.socket.connect", {"side_effect": ConnectionRefusedError()}),
    "another user": ("os.geteuid", {"return_value": os.geteuid() + 1}),
    "no descriptors left": ("os.eventfd", {"side_effect": OSError(errno.EMFILE, "Too many open files")}),
    "no memory to map": ("mmap.mmap", {"side_effect": OSError(errno.ENOMEM, "Cannot allocate memory")}),
}


def reached(world, hosts):
    """Each rank's peers in shared memory, once a gather and a swap with all the others have worked."""
    with local_channels(replace(world, channels={}), hosts) as channels:
        group, others = replace(world, channels=channels), [rank for rank in range(world.size) if rank != world.rank]
        received = {rank: torch.empty(1) for rank in others}
        group.swap([(rank, torch.tensor([float(world.rank)])) for rank in others], [*received.items()])
        assert [tensor.item() for tensor in received.values()] == others
        return group.all_gather_object(sorted(channels))


def with_fault(world, fault):
    target, behaviour = FAULTS[fault]
    with mock.patch(target, **behaviour) if world.rank == 1 else nullcontext():
        return reached(world, "aaab")


def gradient(rank):
    return torch.randn(LARGE, generator=torch.Generator().manual_seed(rank))


def large_sum_is_right(world):
    sums = GradientSums({"w": torch.empty(LARGE)}, world, exact=True)
    sums.begin(range(world.rank, world.rank + 1), 4)
    sums.add("w", world.rank, gradient(world.rank))
    return torch.equal(sums.finish()["w"], (gradient(0) + gradient(1)) + (gradient(2) + gradient(3)))


def same_key_in_two_groups(topology):
    world, pipeline = Mailbox(topology.world), Mailbox(topology.pipeline)
    world.send(topology.world.rank ^ 1, "key", "world")
    pipeline.send(1 - topology.pipeline.rank, "key", "pipeline")
    return pipeline.receive(1 - topology.pipeline.rank, "key"), world.receive(topology.world.rank ^ 1, "key")


@pytest.fixture(scope="module")
def seen():
    def job(topology):
        world, process = topology.world, psutil.Process()
        with mock.patch("torch.distributed.batch_isend_irecv", None), mock.patch("torch.distributed.all_gather", None):
            found = {"sums": world.all_gather_object(large_sum_is_right(world))}
        memories = [fd for fd in Path("/proc/self/fd").iterdir() if "memfd:regrow" in os.path.realpath(fd)]
        return found | {
            "members": [sorted(group.channels) for group in (world, topology.replicas, topology.pipeline)],
            "keys": same_key_in_two_groups(topology),
            "files": [(fd.stat().st_mode & 0o777, fd.stat().st_nlink, fd.stat().st_size) for fd in memories],
            "listeners": [each for each in process.net_connections("unix") if is_listening(each.fd)],
            "hosts": reached(world, "abab"),
            "faults": {fault: with_fault(world, fault) for fault in FAULTS},
        }

    return run_on_layout(job, LayoutSection(replicas=2, stages=2), threads=1)


def is_listening(descriptor):
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        return copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)


def test_every_group_of_one_host_shares_memory_and_keeps_its_messages_apart(seen):
    assert seen["members"] == [[1, 2, 3], [1], [1]]
    assert seen["keys"] == ("pipeline", "world")


def test_a_sum_larger_than_the_rings_has_the_trees_bits_and_needs_no_gloo(seen):
    assert seen["sums"] == [True] * 4


def test_the_memory_is_small_private_and_in_no_folder_and_nothing_listens(seen):
    assert seen["files"] == [(0o600, 0, 4 << 20)] * 3
    assert seen["listeners"] == []


def test_only_processes_of_one_host_share_memory(seen):
    assert seen["hosts"] == [[2], [3], [0], [1]]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_host_on_which_one_process_cannot_share_memory_uses_gloo(seen, fault):
    assert seen["faults"][fault] == [[]] * 4


def test_one_host_and_two_train_to_the_bits_of_one_process(tmp_path):
    def weights(name, **layout):
        settings = {"train.steps": 4, "batch.size": 56, "batch.micro": 8, "sparsity.every": 2, "eval.enabled": False}
        settings |= {"compute": {"threads": 1, "device": "cpu"}, "log.level": "warning", "layout": layout}
        return regrow.train("digits-rigl", settings | {"out": tmp_path / name})["weights_sha256"]

    def job(topology):
        found = [weights("one host", stages=2, shard_optimizer=True)]
        for hosts in ("aabb", "abab"):  # first the replicas are apart, and then the stages
            with mock.patch("socket.gethostname", return_value=hosts[topology.world.rank]):
                found.append(weights(hosts, stages=2, shard_optimizer=True))
        return found

    assert run_on_layout(job, LayoutSection(replicas=4), threads=1) == [weights("alone")] * 3


def test_a_process_that_waits_in_shared_memory_learns_that_its_peer_was_killed(tmp_path):
    def job(topology):
        topology.world.all_gather_object(None)  # or rank 1 may die while rank 0 is still forming its groups
        if topology.world.rank == 1:
            signal.raise_signal(signal.SIGKILL)
        try:
            Mailbox(topology.world).receive(1, "never sent")
        except LostContactError as error:
            (tmp_path / "told").write_text(str(lost_contact(error)))
            raise

    with pytest.raises(RunError, match="rank 1 was killed by SIGKILL"):
        run_on_layout(job, LayoutSection(replicas=2), threads=1)
    assert (tmp_path / "told").read_text().startswith("lost contact with another process")
