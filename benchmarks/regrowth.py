"""The share of a run's time that RigL takes, on the transformer of lm_step.py. It has to stay under 5%.

A regrowth slows two steps: its own, and the next, which builds the kernels' new plans. Its cost is their time beyond
the median step's, at the peak of the schedule.
"""

import argparse
from statistics import median

from engine_runs import WARM_UP
from harness import machine_line, markdown_table
from lm_step import CONTEXT, sparse_seconds

from regrow.distributed.launch.cores import default_threads
from regrow.tasks.language.config import TransformerSection

TIMED_STEPS, EVERY = 16, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--width", type=int, default=768)
    args = parser.parse_args()
    section = TransformerSection(width=args.width, depth=4, heads=args.width // 64, context=CONTEXT)

    rows = []
    for block in args.blocks:
        seconds = sparse_seconds(section, block, TIMED_STEPS, args.threads)
        step, regrowing = median(seconds), TIMED_STEPS - WARM_UP - 1
        cost = seconds[regrowing] + seconds[regrowing + 1] - 2 * step
        rows.append((block, f"{1000 * step:.0f}", f"{1000 * cost:.0f}", f"{cost / (EVERY * step + cost):.1%}"))

    print(f"{machine_line()}, {args.threads} thread(s)\n")
    print(markdown_table(("Block", "Step, ms", "Regrowth, ms", f"Share at one in {EVERY} steps"), rows))


if __name__ == "__main__":
    main()
