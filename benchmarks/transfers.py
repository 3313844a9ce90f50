"""What two processes of one host spend on passing data, through shared memory and through gloo on loopback.

The CPU time is that of one process with all its threads, and means much the same on a busy machine.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from harness import machine_line, markdown_table

from regrow.base.group import Group
from regrow.config.layout import LayoutSection
from regrow.distributed.gradient_sums import GradientSums
from regrow.distributed.launch.start import run_on_layout
from regrow.distributed.mailbox import Mailbox
from regrow.distributed.topology import Topology


def gradient_sum(group: Group, parameters: int) -> Callable[[], object]:
    gradients = dict(enumerate(torch.randn(64, parameters // 64)))
    sums = GradientSums(gradients, group, exact=True)

    def run() -> object:
        sums.begin(range(group.rank, group.rank + 1), 2)
        for key, gradient in gradients.items():
            sums.add(key, group.rank, gradient)
        return sums.finish()

    return run


def activations(group: Group, elements: int) -> Callable[[], None]:
    """Eight micro-batches there and back, as in a pipeline's step."""
    mailbox, tensor, peer = Mailbox(group), torch.randn(elements), 1 - group.rank

    def run() -> None:
        for micro in range(8):
            mailbox.send(peer, micro, mailbox.receive(peer, micro) if group.rank else tensor)
            if not group.rank:
                mailbox.receive(peer, micro)
        mailbox.flush()

    return run


def vote(group: Group) -> Callable[[], object]:
    return partial(group.all_gather_object, (False, None, None, None))


WORK = {
    "summing the gradients of 6.4 million parameters": partial(gradient_sum, parameters=6_400_000),
    "8 activations of 256 KiB, there and back": partial(activations, elements=1 << 16),
    "8 activations of 4 MiB, there and back": partial(activations, elements=1 << 20),
    "a vote": vote,
}


def least_seconds(run: Callable[[], object], rounds: int) -> tuple[float, float]:
    """On the processor, and by the clock. The system brings another thread's CPU time up to date only now and then."""
    turns = []
    for _ in range(rounds):
        cpu, clock = time.process_time(), time.perf_counter()
        for _ in range(5):
            run()
        turns.append(((time.process_time() - cpu) / 5, (time.perf_counter() - clock) / 5))
    return tuple(map(min, zip(*turns, strict=True)))


def measure(rounds: int, topology: Topology) -> list[list[str]]:
    groups, rows = (topology.world, replace(topology.world, channels={})), []
    for name, work in WORK.items():
        seconds = zip(*(least_seconds(work(group), rounds) for group in groups), strict=True)
        rows.append([name, *(f"{shared * 1e3:.2f} / {gloo * 1e3:.2f}" for shared, gloo in seconds)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    rows = run_on_layout(partial(measure, rounds), LayoutSection(replicas=2), threads=1)
    print(f"{machine_line()}\nShared memory / gloo, the least of {rounds} turns\n")
    print(markdown_table(["work", "CPU, ms", "clock, ms"], rows))


if __name__ == "__main__":
    main()
