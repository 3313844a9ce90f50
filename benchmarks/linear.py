"""SparseLinear beside the quickest dense layer, through autograd: forward, and all three gradients.

python benchmarks/linear.py [--rows 1024] [--density 0.1] [--threads 1 2]    the layers of a transformer block
python benchmarks/linear.py --precision fp32                                 against the best in fp32; or both in bf16
python benchmarks/linear.py --rows 1 --forward                               as in generation
python benchmarks/linear.py --rows 1 8 64 1024 8192 --density 0.2 0.5 1 --shapes 512x512 768x3072 --rounds 5
python benchmarks/linear.py --scaling                                        ten times the rows or the non-zeros
"""

import argparse
import itertools
import multiprocessing
import statistics
from ast import literal_eval
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import baseline
import torch
from harness import machine_line, markdown_table, time_interleaved
from layer_work import BLOCKS, beside_dense, forward_backward
from torch import nn

from regrow import SparseLinear
from regrow.training.machine import peak_resident

SHAPES = [(768, 3072), (3072, 768), (768, 2304), (768, 768)]  # inputs and outputs of the layers of a transformer block


def measure(shape: tuple[int, int], rows: int, density: float, args: argparse.Namespace) -> tuple[list[float], str]:
    """The seconds of the dense layer and then of each block's, and how the dense candidates did."""
    x, grad = torch.randn(rows, shape[0], requires_grad=True), torch.randn(rows, shape[1])
    sparse = {f"block {block}": SparseLinear(*shape, density, block=block) for block in args.blocks}
    for layer in sparse.values():
        for got, expected in beside_dense(layer, nn.functional.linear, x, grad):
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)
    if args.precision == "bf16":
        sparse = {name: baseline.InBf16(layer) for name, layer in sparse.items()}
    dense, grad = nn.Linear(*shape), None if args.forward else grad
    with torch.set_grad_enabled(not args.forward):
        contest, work = baseline.contest_of_layer(dense, x, grad, args), baseline.work_on(x, grad)
        peers = {name: partial(work, layer) for name, layer in {"dense": contest.winner.apply(dense), **sparse}.items()}
        return list(time_interleaved(peers, rounds=args.rounds, calls=max(1, 16 // rows)).values()), contest.in_brief()


def speedups(args: argparse.Namespace) -> Iterator[list[object]]:
    for threads, density, rows in itertools.product(args.threads, args.density, args.rows):
        torch.set_num_threads(threads)
        ratios = []
        for shape in args.shapes:
            (dense, *sparse), candidates = measure(shape, rows, density, args)
            ratios.append([dense / own for own in sparse])
            cells = (f"{ratio:.2f}x" for ratio in ratios[-1])
            yield [threads, density, rows, "{} to {}".format(*shape), f"{dense * 1e3:.2f}", *cells, candidates]
        means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
        yield [threads, density, rows, "geometric mean", "", *means, ""]


def cost(features: int, rows: int, density: float, block: int) -> tuple[float, int]:
    """The seconds and the peak bytes of one square layer, on one thread of a fresh process."""
    torch.set_num_threads(1)
    forward_backward(SparseLinear(64, 64, 0.5), torch.ones(8, 64, requires_grad=True), torch.ones(8, 64))()
    before = peak_resident()
    x, grad = torch.randn(rows, features, requires_grad=True), torch.randn(rows, features)
    seconds = time_interleaved({"": forward_backward(SparseLinear(features, features, density, block=block), x, grad)})
    return seconds[""], peak_resident() - before


def scaling(blocks: list[int]) -> Iterator[list[object]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for block in blocks:
            base, *larger = pool.map(cost, [4096] * 3, [512, 5120, 512], [0.02, 0.02, 0.2], [block] * 3)
            for name, grown in zip(("rows", "non-zeros"), larger, strict=True):
                yield [block, name, *(f"{after / before:.1f}x" for before, after in zip(base, grown, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1024])
    parser.add_argument("--density", type=float, nargs="+", default=[0.1])
    parser.add_argument("--shapes", type=lambda text: tuple(map(int, text.split("x"))), nargs="+", default=SHAPES)
    parser.add_argument("--blocks", type=literal_eval, nargs="+", default=[*BLOCKS, (4, 1)], help="such as 1 4,1 16")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--forward", action="store_true", help="without gradients")
    parser.add_argument("--scaling", action="store_true")
    baseline.add_arguments(parser)
    args = parser.parse_args()

    torch.manual_seed(0)
    print(machine_line())
    if args.scaling:
        print("fp32, 4,096 x 4,096, from 512 rows at density 0.02\n")
        print(markdown_table(["block", "ten times the", "time", "memory"], scaling(args.blocks)))
        return
    passes = "forward only" if args.forward else "forward and backward"
    print(f"Ours in {baseline.our_mode(args)}, {passes}, fastest of {args.rounds} turns\n")
    header = ["threads", "density", "rows", "features", "dense, ms", *(f"block {block}" for block in args.blocks)]
    print(markdown_table([*header, "dense candidates"], speedups(args)))


if __name__ == "__main__":
    main()
