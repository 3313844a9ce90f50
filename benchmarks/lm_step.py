"""A whole training step of the sparse transformer in regrow, against the dense one in a plain PyTorch loop.

The sparse time is the mean over one full period of RigL, so it holds a regrowth and the kernels' new plans, and all of
the engine's own work. The dense loop is timed just before and just after it.
"""

import argparse
import time
from statistics import fmean, median

import torch
import torch.nn.functional as F
from engine_runs import step_seconds
from harness import machine_line, markdown_table

from regrow.distributed.launch.cores import default_threads
from regrow.tasks.language.config import TransformerSection
from regrow.tasks.language.model import transformer

BATCH, CONTEXT, VOCABULARY, DENSITY = 8, 128, 256, 0.1
LR, WEIGHT_DECAY = 1e-4, 0.1


def dense_seconds(section: TransformerSection, steps: int) -> list[float]:
    model = transformer(section, VOCABULARY)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)
    seconds = []
    for tokens in torch.randint(VOCABULARY, (2 + steps, BATCH, CONTEXT + 1)):
        start = time.perf_counter()
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return seconds[2:]


def sparse_seconds(section: TransformerSection, block: int, every: int, threads: int) -> list[float]:
    recipe = {
        "task": "language",
        "model": section.model_dump(),
        "data": {"generated": 1_000_000},
        "batch": {"size": BATCH},
        "optimizer": {"name": "adamw", "lr": LR, "weight_decay": WEIGHT_DECAY},
        "sparsity": {"density": DENSITY, "block": block, "method": "rigl", "every": every},
    }
    return step_seconds(recipe, {"compute.threads": threads}, every)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--every", type=int, default=100, help="steps between regrowths, and so the steps timed")
    parser.add_argument("--dense-steps", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    section = TransformerSection(width=args.width, depth=4, heads=args.width // 64, context=CONTEXT)

    rows = []
    before = dense_seconds(section, args.dense_steps)
    for block in args.blocks:
        sparse = sparse_seconds(section, block, args.every, args.threads)
        after = dense_seconds(section, args.dense_steps)
        dense, before = fmean(before + after), after
        times = (f"{1000 * seconds:.0f}" for seconds in (dense, fmean(sparse), median(sparse), max(sparse)))
        rows.append((block, *times, f"{dense / fmean(sparse):.2f}x"))

    print(f"{machine_line()}, {args.threads} thread(s)")
    print(f"4 layers, width {args.width}, {BATCH} x {CONTEXT} bytes, fp32, AdamW, density {DENSITY}", end=", ")
    print(f"RigL every {args.every} steps\n")
    header = ("Block", "Dense, mean ms", "Sparse, mean ms", "median ms", "slowest ms", "Speed-up of the means")
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
