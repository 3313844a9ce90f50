import time
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from regrow.base.group import Group
from regrow.base.serialization import pack_apart
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.start import run_on_layout
from regrow.distributed.mailbox import Mailbox
from regrow.distributed.schedule import Transfer, process_order

LARGE = 1 << 23  # elements: more than any socket buffers


def mixed(index):
    return {"x": torch.arange(6.0 * index).view(index, 6).t(), "mask": (torch.ones(index, dtype=torch.bool), None)}


def out_of_order(group):
    mailbox, peer = Mailbox(group), 1 - group.rank
    for index in range(4):
        mailbox.send(peer, ("value", index), mixed(index))
    mailbox.send(peer, "twice", 1)
    mailbox.send(peer, "twice", 2)
    twice = [mailbox.receive(peer, "twice") for _ in range(2)]
    values = {index: mailbox.receive(peer, ("value", index)) for index in (2, 0, 3, 1)}
    mailbox.flush()
    return twice, values


def kept_apart(group):
    """The CPU stands in for a GPU, and gloo for NCCL."""
    mailbox, peer = Mailbox(group, torch.device("cpu")), 1 - group.rank
    for index in range(4):
        mailbox.send(peer, index, mixed(index))
    for index in range(4):
        mailbox.expect(peer, index)
    values = {index: mailbox.receive(peer, index) for index in (2, 0, 3, 1)}
    mailbox.flush()
    return values, group.all_gather_object(mixed(21 * group.rank), torch.device("cpu"))


def sends_around_a_collective(group):
    """Would hang if a send waited for its receiver."""
    mailbox, peer = Mailbox(group), 1 - group.rank
    mailbox.send(peer, "large", torch.full((LARGE,), float(group.rank)))
    ranks = group.all_gather_object(group.rank)
    mean = mailbox.receive(peer, "large").mean().item()
    mailbox.flush()
    return ranks, mean


def buffer_lifetime(group):
    """Whether the sent buffer is alive before delivery, and after it but before any flush."""
    mailbox, peer, buffers = Mailbox(group), 1 - group.rank, []

    def watched_pack(value, gpu):
        message, on_gpu = pack_apart(value, gpu)
        buffers.append(weakref.ref(message.untyped_storage()))
        return message, on_gpu

    with mock.patch("regrow.distributed.mailbox.pack_apart", watched_pack):
        mailbox.send(peer, "large", torch.zeros(LARGE))
    before = buffers[0]() is not None
    group.all_gather_object(None)
    mailbox.receive(peer, "large")
    for _ in range(3000):
        if buffers[0]() is None:
            break
        time.sleep(0.01)
    after = buffers[0]() is not None
    mailbox.flush()
    return before, after


def pipeline(topology, kind):
    """Each pass signs a list and hands it on."""
    mailbox, processes, kept, returned = Mailbox(topology.pipeline), topology.stage_processes, {}, []
    for op in process_order(kind, processes, 5, topology.pipeline.rank):
        if isinstance(op, Transfer):
            continue
        step = -1 if op.backward else 1
        if 0 <= op.stage - step < len(processes):
            trail = mailbox.receive(processes[op.stage - step], (op.backward, op.stage, op.micro))
        else:
            trail = kept.pop(op.micro) if op.backward else [op.micro]
        trail = [*trail, "FB"[op.backward] + str(op.stage)]
        if 0 <= op.stage + step < len(processes):
            mailbox.send(processes[op.stage + step], (op.backward, op.stage + step, op.micro), trail)
        elif op.backward:
            returned.append(trail)
        else:
            kept[op.micro] = trail
    mailbox.flush()
    return returned


@pytest.fixture(scope="module")
def by_transport():
    def check_all(topology):
        checks = (out_of_order, kept_apart, sends_around_a_collective, buffer_lifetime)
        found = {check.__name__: check(topology.pipeline) for check in checks}
        return found | {kind: pipeline(topology, kind) for kind in ("1f1b", "afab")}

    def job(topology):
        apart = replace(topology, pipeline=replace(topology.pipeline, channels={}))
        return {"one host": check_all(topology), "two hosts": check_all(apart)}

    return run_on_layout(job, LayoutSection(placement=(0, 1, 1, 0)), threads=1)


@pytest.fixture(params=["one host", "two hosts"])
def results(by_transport, request):
    return by_transport[request.param]


def test_values_of_any_shape_are_received_in_any_order(results):
    twice, values = results["out_of_order"]
    assert twice == [1, 2]
    for index in range(4):
        assert torch.equal(values[index]["x"], mixed(index)["x"])
        assert values[index]["mask"][0].tolist() == [True] * index
        assert values[index]["mask"][1] is None


def test_tensors_that_travel_apart_from_the_rest_of_a_value_arrive_in_their_places(results):
    values, gathered = results["kept_apart"]
    found = [*values.values(), *gathered]
    for index, value in zip([2, 0, 3, 1, 0, 21], found, strict=True):
        assert torch.equal(value["x"], mixed(index)["x"])
        assert (value["mask"][0].tolist(), value["mask"][1]) == ([True] * index, None)


def test_a_tensor_that_is_kept_apart_adds_none_of_its_bytes_to_the_message():
    message, apart = pack_apart({"x": torch.zeros(1000)}, torch.device("cpu"))
    assert len(message) < 300
    assert len(apart) == 4032


def test_sends_do_not_block_nor_disturb_collectives(results):
    assert results["sends_around_a_collective"] == ([0, 1], 1.0)


def test_a_buffer_is_freed_once_delivered(results):
    assert results["buffer_lifetime"] == (True, False)


@pytest.mark.parametrize("kind", ["1f1b", "afab"])
def test_micro_batches_go_down_and_back_up_a_placed_pipeline(results, kind):
    assert results[kind] == [[micro, "F0", "F1", "F2", "F3", "B3", "B2", "B1", "B0"] for micro in range(5)]


def test_a_value_sent_to_oneself_is_passed_as_it_is():
    mailbox, value = Mailbox(Group()), [torch.ones(2)]
    mailbox.send(0, "key", value)
    assert mailbox.receive(0, "key") is value
    with pytest.raises(LookupError, match="has not sent"):
        mailbox.receive(0, "key")
