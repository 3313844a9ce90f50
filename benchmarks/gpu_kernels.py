"""The Triton kernels beside cuBLAS and PyTorch's BSR product, on a CUDA GPU.

python benchmarks/gpu_kernels.py [--rows 4096] [--features 4096] [--density 0.1] [--dtype bf16] [--blocks 16 64]
"""

import argparse
import statistics
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from harness import markdown_table
from layer_work import output_and_gradients
from torch import Tensor, nn

from regrow import SparseLinear
from regrow.sparse.kernels import Plan, gpu
from regrow.sparse.kernels.gpu import table
from regrow.sparse.pattern import SQUARES, Grid

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32}
ROUTES = {"sparse": False, "expanded": True}
CALLS = 5  # in a turn

Peer = Callable[[], Sequence[Tensor]]


def time_on_device(peers: Mapping[str, Peer], rounds: int, *, head_start: bool) -> dict[str, float]:
    """Median milliseconds a call. With a `head_start` the host queues a turn in advance, so only the GPU is timed."""
    samples: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(rounds):
        for name, run in peers.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            if head_start:
                torch.cuda._sleep(20_000_000)  # clock cycles
            start.record()
            for _ in range(CALLS):
                run()
            stop.record()
            stop.synchronize()
            samples[name].append(start.elapsed_time(stop) / CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def check_agreement(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for got, wanted in zip(results, expected, strict=True):
        error = float((got.float() - wanted.float()).abs().max() / wanted.float().abs().max())
        if not error < 0.02:  # a few roundings to bf16
            sys.exit(f"{name} differs from the dense product by {error:.2g} of its largest entry")


def dense_passes(x: Tensor, grad: Tensor, weight: Tensor) -> Sequence[Tensor]:
    return F.linear(x, weight), grad @ weight, grad.T @ x


def sparse_passes(x: Tensor, grad: Tensor, values: Tensor, plan: Plan, expands: bool) -> Sequence[Tensor]:
    with mock.patch.object(table, "expands", return_value=expands):
        return gpu.forward(x, values, None, plan), *gpu.backward(grad, x, values, plan, (True, True, False))[:2]


def bsr_forward(x: Tensor, weight: Tensor, block: int) -> Peer | None:
    """PyTorch's own block-sparse product, if it takes this case. Its fast kernels start at block 16."""
    if block < 16:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # that BSR is in beta, and is not tuned for this shape
            bsr = weight.to_sparse_bsr((block, block))
            F.linear(x, bsr)
    except RuntimeError as error:
        print(f"PyTorch's BSR product refused block {block}: {error}", file=sys.stderr)
        return None
    return lambda: [F.linear(x, bsr)]


def measure(x: Tensor, grad: Tensor, block: int, density: float, rounds: int) -> list[object]:
    rows, features = x.shape
    layer = SparseLinear(features, features, density, block=block, bias=False).to(x)
    dense = nn.Linear(features, features, bias=False).to(x)
    values, weight = layer.values.detach(), dense.weight.detach().copy_(layer.dense_weight().detach())
    plan = Plan(layer.positions, features, features, block)

    kernels = {route: partial(sparse_passes, x, grad, values, plan, expands) for route, expands in ROUTES.items()}
    layers = {"SparseLinear": partial(output_and_gradients, layer, x, grad)}
    forwards: dict[str, Peer] = {"forward": lambda: [gpu.forward(x, values, None, plan)]}
    if bsr := bsr_forward(x, weight, block):
        forwards["BSR forward"] = bsr

    y, grad_x, grad_weight = dense_passes(x, grad, weight)
    expected = y, grad_x, Grid(features, features, block).take(grad_weight, layer.positions)
    for name, run in (kernels | layers | forwards).items():  # which also compiles them
        check_agreement(f"{name} at block {block}", run(), expected[:1] if name in forwards else expected)

    kernels["dense"] = partial(dense_passes, x, grad, weight)
    forwards["dense forward"] = lambda: [F.linear(x, weight)]
    layers["nn.Linear"] = partial(output_and_gradients, dense, x, grad)
    times = time_on_device(kernels | forwards, rounds, head_start=True)
    times |= time_on_device(layers, rounds, head_start=False)

    def speedup(name: str, peer: str) -> str:
        return f"{times[peer] / times[name]:.2f}x" if name in times else "-"

    return [
        block,
        "expanded" if table.expands(plan, rows, x.dtype) else "sparse",
        f"{times['dense']:.3f}",
        *(speedup(route, "dense") for route in ROUTES),
        speedup("SparseLinear", "nn.Linear"),
        speedup("forward", "dense forward"),
        speedup("BSR forward", "dense forward"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--features", type=int, default=4096)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--blocks", type=int, nargs="+", choices=SQUARES, default=SQUARES)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    if not gpu.available():
        parser.exit(2, "This benchmark needs an NVIDIA GPU of compute capability 8.0 or later, and regrow[gpu].\n")

    import triton

    torch.manual_seed(0)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if args.dtype == "tf32" else "ieee"
    x, grad = torch.randn(2, args.rows, args.features, dtype=DTYPES[args.dtype], device=DEVICE)
    results = [measure(x, grad, block, args.density, args.rounds) for block in args.blocks]

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    print(f"{args.dtype}, {args.rows} rows, {args.features} x {args.features}, density {args.density}")
    print(f"Speed-ups over cuBLAS, medians of {args.rounds} turns. Only the layer's includes the host's time.\n")
    header = ["block", "route taken", "dense, ms", "sparse route", "expanded route", "layer", "forward", "BSR forward"]
    print(markdown_table(header, results))


if __name__ == "__main__":
    main()
