"""SparseConv2d beside the quickest dense layer, through autograd: forward, and all three gradients.

python benchmarks/conv.py [--batch 32] [--density 0.1] [--threads 1 2] [--all]
"""

import argparse
from functools import partial
from typing import NamedTuple

import baseline
import torch
from harness import machine_line, markdown_table, time_interleaved
from layer_work import FORMATS, beside_dense
from torch import nn

from regrow import SparseConv2d


class Shape(NamedTuple):
    in_channels: int
    out_channels: int
    kernel: int
    stride: int
    side: int  # of the input

    def __str__(self) -> str:
        return "{0} to {1}, {2}x{2}, stride {3}, on {4}x{4}".format(*self)


HEADLINE = Shape(256, 256, 3, 1, 14)
RESNETS = [
    Shape(16, 16, 3, 1, 32),
    Shape(64, 64, 3, 1, 8),
    Shape(64, 64, 3, 1, 56),
    Shape(128, 128, 3, 2, 56),
    Shape(512, 512, 3, 1, 7),
    Shape(64, 256, 1, 1, 56),
    Shape(1024, 256, 1, 1, 14),
    Shape(512, 1024, 1, 2, 28),
]


def measure(shape: Shape, form: torch.memory_format, args: argparse.Namespace) -> tuple[list[float], str]:
    """The seconds of the dense layer and then of each block's, and how the dense candidates did."""
    sizes, options = shape[:3], {"stride": shape.stride, "padding": shape.kernel // 2}
    dense = nn.Conv2d(*sizes, **options).to(memory_format=form)
    sparse = {
        f"block {block}": SparseConv2d(*sizes, **options, density=args.density, block=block) for block in args.blocks
    }
    x = torch.randn(args.batch, shape.in_channels, shape.side, shape.side).to(memory_format=form).requires_grad_()
    grad = torch.randn_like(dense(x))
    for layer in sparse.values():
        for got, expected in beside_dense(layer, partial(nn.functional.conv2d, **options), x, grad):
            torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    if args.precision == "bf16":
        sparse = {name: baseline.InBf16(layer) for name, layer in sparse.items()}
    contest, work = baseline.contest_of_layer(dense, x, grad, args), baseline.work_on(x, grad)
    peers = {name: partial(work, layer) for name, layer in {"dense": contest.winner.apply(dense), **sparse}.items()}
    return list(time_interleaved(peers, rounds=args.rounds).values()), contest.in_brief()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--all", action="store_true", help="also other layers of ResNet-20 and ResNet-50")
    baseline.add_arguments(parser)
    args = parser.parse_args()

    torch.manual_seed(0)
    table = []
    for threads in args.threads:
        torch.set_num_threads(threads)
        for shape in [HEADLINE, *RESNETS] if args.all else [HEADLINE]:
            for name, form in FORMATS.items():
                (dense, *sparse), candidates = measure(shape, form, args)
                ratios = (f"{dense / own:.1f}x" for own in sparse)
                table.append([threads, shape, name, f"{dense * 1e3:.1f}", *ratios, candidates])

    print(machine_line())
    print(
        f"Ours in {baseline.our_mode(args)}, batch {args.batch}, density {args.density}, best of {args.rounds} turns\n"
    )
    header = ["threads", "channels", "format", "dense, ms", *(f"block {block}" for block in args.blocks)]
    print(markdown_table([*header, "dense candidates"], table))


if __name__ == "__main__":
    main()
