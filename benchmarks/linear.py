"""SparseLinear beside nn.Linear, through autograd: forward, and the gradients of the input, the weights and the bias.

python benchmarks/linear.py [--rows 1024] [--density 0.1] [--threads 1 2]
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from harness import machine_line, markdown_table, time_interleaved
from torch import Tensor, nn

from regrow import SparseLinear

SHAPES = [(768, 3072), (3072, 768), (768, 2304), (768, 768)]  # inputs and outputs of the layers of a transformer block
BLOCKS = [1, 4, 8, 16]


def forward_backward(layer: nn.Module, x: Tensor, grad: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: torch.autograd.grad(layer(x), (x, *layer.parameters()), grad)


def check_agreement(layer: SparseLinear, x: Tensor, grad: Tensor) -> None:
    leaves = x, layer.values, layer.bias
    outputs = layer(x), nn.functional.linear(x, layer.dense_weight(), layer.bias)
    sparse, dense = ((y, *torch.autograd.grad(y, leaves, grad)) for y in outputs)
    torch.testing.assert_close(sparse, dense, rtol=1e-4, atol=1e-3)


def measure(in_features: int, out_features: int, rows: int, density: float, rounds: int) -> dict[str, float]:
    x, grad = torch.randn(rows, in_features, requires_grad=True), torch.randn(rows, out_features)
    sparse = {f"block {block}": SparseLinear(in_features, out_features, density, block=block) for block in BLOCKS}
    for layer in sparse.values():
        check_agreement(layer, x, grad)
    layers = {"dense": nn.Linear(in_features, out_features), **sparse}
    return time_interleaved({name: forward_backward(layer, x, grad) for name, layer in layers.items()}, rounds=rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()

    torch.manual_seed(0)
    names = [f"block {block}" for block in BLOCKS]
    table = []
    for threads in args.threads:
        torch.set_num_threads(threads)
        speedups = []
        for shape in SHAPES:
            seconds = measure(*shape, args.rows, args.density, args.rounds)
            speedups.append([seconds["dense"] / seconds[name] for name in names])
            cells = (f"{speedup:.1f}x" for speedup in speedups[-1])
            table.append([threads, "{} to {}".format(*shape), f"{seconds['dense'] * 1e3:.2f}", *cells])
        means = (f"{statistics.geometric_mean(column):.1f}x" for column in zip(*speedups, strict=True))
        table.append([threads, "geometric mean", "", *means])

    print(machine_line())
    print(f"fp32, {args.rows} rows, density {args.density}, fastest of {args.rounds} turns\n")
    print(markdown_table(["threads", "features", "dense, ms", *names], table))


if __name__ == "__main__":
    main()
