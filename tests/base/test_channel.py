import os
import random
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from regrow.base.channel import Channel, make_descriptors
from regrow.base.errors import LostContactError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use gloo")

RING = 4096


def pair():
    descriptors, sockets = make_descriptors(RING), socket.socketpair()
    copies = [os.dup(descriptor) for descriptor in descriptors]
    return Channel(sockets[0], descriptors, 0), Channel(sockets[1], copies, 1)


@pytest.fixture
def ends():
    """A test that closes an end takes it out of the list."""
    ends = list(pair())
    yield ends
    for end in ends:
        end.close()


def noise(length):
    return torch.randint(256, (length,), dtype=torch.uint8)


def test_messages_of_any_length_cross_in_both_directions_at_once(ends):
    lengths = [0, 1, RING - 65, RING - 64, RING - 63, RING, 50 * RING + 7, *random.choices(range(2 * RING), k=200)]
    sent = [[noise(length) for length in lengths] for _ in ends]

    def talk(side):
        heard = []
        for message in sent[side]:
            ends[side].send(0, message)
            heard.append(ends[side].receive(0))
        return heard

    with ThreadPoolExecutor(2) as pool:
        for side, heard in enumerate(pool.map(talk, (0, 1))):
            assert all(torch.equal(*both) for both in zip(heard, sent[1 - side], strict=True))


def test_thousands_of_sends_wait_for_no_receiver_and_keep_their_order(ends):
    for number in range(3000):
        ends[0].send(0, torch.tensor(number))
    assert [int(ends[1].receive(0, torch.tensor(0))) for _ in range(3000)] == list(range(3000))


def test_a_tag_is_received_past_the_messages_of_others(ends):
    large, halves = noise(10 * RING), torch.randn(3, 5).bfloat16()
    for tag, message in ((1, large), (1, halves), (2, torch.tensor([7.0]))):
        ends[0].send(tag, message)
    assert ends[1].receive(2, torch.empty(1)).item() == 7
    assert torch.equal(ends[1].receive(1), large)
    assert torch.equal(ends[1].receive(1, torch.empty_like(halves)), halves)


def test_a_tensor_that_has_crossed_can_still_give_up_its_memory(ends):
    sent, received = torch.ones(4), torch.empty(4)
    ends[0].send(0, sent)
    ends[1].receive(0, received)
    assert [tensor.untyped_storage().resize_(0).nbytes() for tensor in (sent, received)] == [0, 0]


def test_a_tensor_of_the_wrong_size_or_strides_is_refused(ends):
    with pytest.raises(ValueError, match="only a contiguous tensor"):
        ends[0].send(0, torch.ones(4, 4).T)
    ends[0].send(0, torch.ones(4))
    with pytest.raises(RuntimeError, match="sent 16 bytes where this one expected 12"):
        ends[1].receive(0, torch.empty(3))


def test_what_was_sent_before_a_close_arrives_and_then_the_loss_is_told(ends):
    ends[1].send(0, message := noise(100))
    ends.pop().close()
    assert torch.equal(ends[0].receive(0), message)
    with pytest.raises(LostContactError):
        ends[0].receive(0)
    with pytest.raises(LostContactError):
        ends[0].send(0, noise(2 * RING)).result()


def test_a_receiver_sleeps_while_it_waits(ends):
    def wait():
        started = time.thread_time()
        ends[1].receive(0)
        return time.thread_time() - started

    with ThreadPoolExecutor(1) as pool:
        spent = pool.submit(wait)
        time.sleep(0.5)
        ends[0].send(0, noise(1))
        assert spent.result() < 0.05


def test_closing_ends_a_send_that_waits_and_leaves_no_descriptor_or_mapping():
    before = set(Path("/proc/self/fd").iterdir())
    ends = pair()
    ends[0].send(0, noise(2 * RING))
    assert "memfd:regrow" in Path("/proc/self/maps").read_text()
    for end in ends:
        end.close()
    assert set(Path("/proc/self/fd").iterdir()) <= before
    assert "memfd:regrow" not in Path("/proc/self/maps").read_text()
