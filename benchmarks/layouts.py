"""Replicas, stages and optimiser shards against one process and against plain DDP, on one thread a process.

    python benchmarks/layouts.py                     about five minutes
    python benchmarks/layouts.py --quick --rows 2    about two, without DDP and the shards' memory

It needs two idle cores. Choose `--rows` so that a step takes about a second.
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import machine_line, markdown_table
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import regrow
from regrow.optim.builtin import BuiltinOptimizer
from regrow.runs.metrics import read_records

VOCABULARY, CONTEXT, DEPTH = 256, 128, 8
WARM_UP = 2
RATE = 1e-3


@dataclass(frozen=True)
class Job:
    """`rows` is a micro-batch's sequences, and `steps` includes the warm-up."""

    width: int
    rows: int
    steps: int
    micro_batches: int = 8

    def model(self) -> nn.Sequential:
        torch.manual_seed(0)
        layer = partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True, norm_first=True)
        layers = [layer(self.width, 4, 4 * self.width) for _ in range(DEPTH)]
        head = nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, VOCABULARY))
        return nn.Sequential(nn.Embedding(VOCABULARY, self.width), *layers, head)

    def data(self) -> TensorDataset:
        shape = self.steps * self.micro_batches * self.rows, CONTEXT
        tokens = torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
        return TensorDataset(tokens, (tokens + 1) % VOCABULARY)


@dataclass(frozen=True)
class Outcome:
    seconds: list[float]
    """Of each step after the warm-up."""
    loss: float
    """Of the last step, which shows that the peers did the same work."""
    weights_sha256: str | None = None


def token_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def with_regrow(job: Job, layout: dict, loss: Callable[[Tensor, Tensor], Tensor] = token_loss) -> Outcome:
    with tempfile.TemporaryDirectory() as out:
        result = regrow.train(
            {
                "task": lambda _: regrow.Task(job.model(), job.data(), loss=loss),
                "data": {"shuffle": False},
                "batch": {"size": job.micro_batches * job.rows, "micro": job.rows},
                "optimizer": {"name": "adamw", "lr": RATE},
                "compute": {"device": "cpu", "threads": 1},
                "layout": {"restarts": 1, **layout},  # with restarts, a lone process is a fresh one like the others
                "log": {"every": 1, "window": 1, "level": "warning", "progress": False},
                "checkpoint": {"enabled": False},
                "out": out,
            }
        )
        clock = [line["seconds"] for line in read_records(Path(out))][WARM_UP - 1 :]
    return Outcome([end - start for start, end in pairwise(clock)], result["train"]["loss"], result["weights_sha256"])


def apart(job: Job) -> Outcome:
    """The machine's limit: two runs at once that never meet, each with half of the micro-batches."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        halves = list(pool.map(with_regrow, [replace(job, micro_batches=job.micro_batches // 2)] * 2, [{}, {}]))
    return max(halves, key=lambda half: median(half.seconds))


def with_ddp(job: Job) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(ddp_rank, (job, Path(scratch)), nprocs=2)
        return Outcome(*json.loads(Path(scratch, "outcome").read_text()))


def ddp_rank(rank: int, job: Job, scratch: Path) -> None:
    """DDP at its best: one all-reduce a step, overlapped with backward, on gradients that live in its buckets."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", store=dist.FileStore(str(scratch / "store"), 2), rank=rank, world_size=2)
    model = DistributedDataParallel(job.model(), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0, fused=True)
    each, seconds = job.micro_batches // 2, []
    inputs, targets = (tensor.view(job.steps, 2, each, job.rows, CONTEXT)[:, rank] for tensor in job.data().tensors)
    for step in range(job.steps):
        started, total = time.perf_counter(), torch.zeros(())
        for micro in range(each):
            with model.no_sync() if micro < each - 1 else nullcontext():
                loss = token_loss(model(inputs[step, micro]), targets[step, micro]) / each
                loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    dist.all_reduce(total)
    if rank == 0:
        (scratch / "outcome").write_text(json.dumps([seconds[WARM_UP:], total.item() / 2]))
    dist.destroy_process_group()


def measuring_loss(scratch: Path, names: list[str], logits: Tensor, target: Tensor) -> Tensor:
    """The loss runs inside each training process, so from here the optimiser's live tensors can be found."""
    optimizers = [found for found in gc.get_objects() if type(found) is BuiltinOptimizer]
    tensors = [tensor for optimizer in optimizers for name in names for tensor in optimizer.per_weight(name).values()]
    state = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    (scratch / str(dist.get_rank())).write_text(json.dumps([state, psutil.Process().memory_info().rss]))
    return token_loss(logits, target)


def memory_by_rank(job: Job, *, sharded: bool) -> list[list[int]]:
    """The bytes of optimiser state, and of the whole process, at the last forward pass."""
    with tempfile.TemporaryDirectory() as scratch:
        loss = partial(measuring_loss, Path(scratch), [name for name, _ in job.model().named_parameters()])
        with_regrow(job, {"replicas": 2, "shard_optimizer": sharded}, loss)
        return [json.loads(Path(scratch, str(rank)).read_text()) for rank in range(2)]


def speed_rows(job: Job, rounds: int, *, ddp: bool) -> list[list[str]]:
    peers = {
        "1 process": partial(with_regrow, job, {}),
        "2 replicas": partial(with_regrow, job, {"replicas": 2}),
        **({"plain DDP": partial(with_ddp, job)} if ddp else {}),
        "2 stages": partial(with_regrow, job, {"stages": 2}),
    }
    turns = [{name: run() for name, run in peers.items()} | {"2 halves apart": apart(job)} for _ in range(rounds)]
    outcomes = [turn[name] for turn in turns for name in peers]
    losses = [outcome.loss for outcome in outcomes]
    if len({outcome.weights_sha256 for outcome in outcomes} - {None}) > 1 or max(losses) > 1.001 * min(losses):
        raise SystemExit(f"The peers did not train the same model: {turns}")

    def row(ours: str, peer: str, target: float | None = None) -> list[str]:
        fast, slow = (median(s for turn in turns for s in turn[name].seconds) for name in (ours, peer))
        ratios = [median(turn[peer].seconds) / median(turn[ours].seconds) for turn in turns]
        ratio = f"{slow / fast:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        judged = [f"{target}x", verdict(slow / fast >= target)] if target else ["", ""]
        return [f"step: {ours} against {peer}", f"{fast:.3f} s", f"{slow:.3f} s", ratio, *judged]

    return [
        row("2 replicas", "1 process", 1.8),
        *([row("2 replicas", "plain DDP", 0.95)] if ddp else []),
        row("2 stages", "1 process", 1.6),
        row("2 halves apart", "1 process"),
    ]


def memory_rows(job: Job) -> list[list[str]]:
    rows = []
    by_rank = zip(memory_by_rank(job, sharded=True), memory_by_rank(job, sharded=False), strict=True)
    for rank, (sharded, whole) in enumerate(by_rank):
        for what, ours, peer, target in zip(("optimiser state", "resident"), sharded, whole, (0.4, None), strict=True):
            cut, sizes = 1 - ours / peer, [f"{size / 2**20:.1f} MiB" for size in (ours, peer)]
            judged = [f"{target:.0%} less", verdict(cut >= target)] if target else ["", ""]
            rows.append([f"{what}, rank {rank}: sharded against not", *sizes, f"{cut:.0%} less", *judged])
    return sorted(rows)


def verdict(met: bool) -> str:
    return "yes" if met else "NO"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rows", type=int, default=3, help=f"sequences of {CONTEXT} tokens in a micro-batch")
    parser.add_argument("--steps", type=int, default=5, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only the speed of replicas and stages")
    args = parser.parse_args()
    job = Job(args.width, args.rows, WARM_UP + args.steps)
    rows = speed_rows(job, args.rounds, ddp=not args.quick)
    rows += [] if args.quick else memory_rows(Job(args.width, 1, WARM_UP))
    sizes = [parameter.numel() for parameter in job.model().parameters()]
    print(
        f"{machine_line()}\n\nA dense transformer of {sum(sizes):,} parameters (the largest is "
        f"{max(sizes) / sum(sizes):.1%} of them) under fused AdamW; {job.micro_batches} micro-batches of "
        f"{job.rows * CONTEXT} tokens. Medians of {args.rounds} x {args.steps} steps, with the range over rounds.\n"
    )
    print(markdown_table(["measure", "ours", "peer", "result", "target", "met"], rows))


if __name__ == "__main__":
    main()
