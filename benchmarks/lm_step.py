"""A whole training step of the sparse transformer in regrow, against the quickest dense one in a plain PyTorch loop.

The sparse time is the mean over one full period of RigL, so it holds a regrowth and the kernels' new plans, and all of
the engine's own work. The dense loop is timed just before and just after it.
"""

import argparse
from statistics import fmean, median

import baseline
import torch
from dense_lm import DenseLm
from engine_runs import step_seconds
from harness import machine_line, markdown_table

from regrow.distributed.launch.cores import default_threads
from regrow.tasks.language.config import TransformerSection

BATCH, CONTEXT, DENSITY = 8, 128, 0.1


def sparse_seconds(section: TransformerSection, block: int, args: argparse.Namespace) -> list[float]:
    recipe = {
        "task": "language",
        "model": section.model_dump(),
        "data": {"generated": 1_000_000},
        "batch": {"size": BATCH},
        "optimizer": {"name": "adamw", "lr": 1e-4, "weight_decay": 0.1},
        "sparsity": {"density": DENSITY, "block": block, "method": "rigl", "every": args.every},
        "precision": {"mode": baseline.our_mode(args)},
    }
    return step_seconds(recipe, {"compute.threads": torch.get_num_threads()}, args.every)


def compare(section: TransformerSection, args: argparse.Namespace) -> None:
    loop, rows = DenseLm(section, BATCH), []
    contest = loop.contest(args)
    print(f"Dense candidates, forward and backward with one layer:\n\n{contest}\n", flush=True)
    before = loop.step_seconds(contest.winner, args.dense_steps)
    for block in args.blocks:
        sparse = sparse_seconds(section, block, args)
        after = loop.step_seconds(contest.winner, args.dense_steps)
        dense, before = fmean(before + after), after
        times = (f"{1000 * seconds:.0f}" for seconds in (dense, fmean(sparse), median(sparse), max(sparse)))
        rows.append((block, *times, f"{dense / fmean(sparse):.2f}x"))
    header = ("Block", "Dense, mean ms", "Sparse, mean ms", "median ms", "slowest ms", "Speed-up of the means")
    print(markdown_table(header, rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[default_threads()])
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--every", type=int, default=100, help="steps between regrowths, and so the steps timed")
    parser.add_argument("--dense-steps", type=int, default=15)
    baseline.add_arguments(parser)
    args = parser.parse_args()
    section = TransformerSection(width=args.width, depth=4, heads=args.width // 64, context=CONTEXT)

    print(machine_line())
    print(f"4 layers, width {args.width}, {BATCH} x {CONTEXT} bytes, AdamW", end="; ")
    print(f"ours in {baseline.our_mode(args)} at density {DENSITY}, RigL every {args.every} steps")
    for threads in args.threads:
        torch.set_num_threads(threads)
        print(f"\n## {threads} thread(s)\n")
        compare(section, args)


if __name__ == "__main__":
    main()
