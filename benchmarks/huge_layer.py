"""Peak memory of a layer that would not fit if it were dense: AdamW steps and one regrowth.

The default layer is 65,536 x 65,536 at density 0.001, on 64 rows. It has to stay under 1.5 GiB, PyTorch included.
"""

import argparse
import time

import torch
from harness import machine_line, markdown_table

import regrow
from regrow.training.machine import peak_resident

GIB = 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=65_536)
    parser.add_argument("--density", type=float, default=0.001)
    parser.add_argument("--block", type=int, default=1)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--method", choices=["rigl", "set"], default="rigl")
    options = parser.parse_args()

    torch.manual_seed(0)
    table = []

    def note(stage: str, started: float) -> None:
        table.append([stage, f"{time.perf_counter() - started:.2f}", f"{peak_resident() / GIB:.2f}"])

    started = time.perf_counter()
    layer = regrow.SparseLinear(options.features, options.features, options.density, block=options.block)
    optimizer = torch.optim.AdamW(layer.parameters())
    regrower = regrow.Regrower(layer, optimizer, total_steps=1000, method=options.method, every=3)
    note(f"make {layer.nonzeros:,} weights", started)

    for step in range(1, 6):
        started = time.perf_counter()
        inputs = torch.randn(options.rows, options.features, requires_grad=True)
        layer(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        moved = sum(regrower.step().values())
        note(f"step {step}, and {options.method} moves {moved:,} blocks" if moved else f"step {step}", started)

    dense = options.features**2 * 4
    print(f"{machine_line()}, threads: {torch.get_num_threads()}\n")
    print(markdown_table(["Stage", "Seconds", "Peak so far, GiB"], table))
    print(f"\nThe peak is {peak_resident() / dense:.3f} of the dense weight matrix alone ({dense / GIB:.1f} GiB).")


if __name__ == "__main__":
    main()
