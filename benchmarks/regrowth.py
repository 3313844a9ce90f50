"""What regrowth costs in time and in memory.

By default: the share of a run's time that RigL takes, on the transformer of lm_step.py. It has to stay under 5%.
A regrowth slows two steps: its own, and the next, which builds the kernels' new plans. Its cost is their time beyond
the median step's, at the peak of the schedule.

With --memory, on Linux: how far those two steps lift the peak of one large layer's training above that of ordinary
steps. With --before, the same for the `src` folder of another built checkout, which must choose the same patterns.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch
from harness import machine_line, markdown_table

import regrow
from regrow.distributed.launch.cores import default_threads

TIMED_STEPS, EVERY = 16, 100
FEATURES, DENSITY, ROWS = 8192, 0.1, 64


def time_table(blocks: list[int], width: int, threads: int) -> str:
    # Not at the top, since --before runs this file against another version of the package.
    from engine_runs import WARM_UP
    from lm_step import CONTEXT, sparse_seconds

    from regrow.tasks.language.config import TransformerSection

    section = TransformerSection(width=width, depth=4, heads=width // 64, context=CONTEXT)
    rows = []
    for block in blocks:
        seconds = sparse_seconds(section, block, TIMED_STEPS, threads)
        step, regrowing = median(seconds), TIMED_STEPS - WARM_UP - 1
        cost = seconds[regrowing] + seconds[regrowing + 1] - 2 * step
        rows.append((block, f"{1000 * step:.0f}", f"{1000 * cost:.0f}", f"{cost / (EVERY * step + cost):.1%}"))
    return markdown_table(("Block", "Step, ms", "Regrowth, ms", f"Share at one in {EVERY} steps"), rows)


def measure_layer(method: str, block: int) -> tuple[float, float, str]:
    """The MiB that a regrowth adds to the peak, the CPU seconds of `Regrower.step`, and a digest of what it leaves."""
    torch.manual_seed(0)
    layer = regrow.SparseLinear(FEATURES, FEATURES, DENSITY, block=block)
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)  # which needs no scratch memory of its own
    regrower = regrow.Regrower(layer, optimizer, total_steps=1000, method=method, every=3)
    peaks, seconds = [], []
    for _ in range(4):
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        layer(torch.randn(ROWS, FEATURES, requires_grad=True)).square().mean().backward()
        optimizer.step()
        started = time.process_time()
        regrower.step()
        seconds.append(time.process_time() - started)
        optimizer.zero_grad()
        peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)
    left = layer.positions, layer.values.detach(), optimizer.state[layer.values]["exp_avg"]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in left)).hexdigest()
    return max(peaks[2:]) - peaks[1], seconds[2], digest[:12]


def memory_table(blocks: list[int], before: str | None, threads: int) -> str:
    """Each case has a process of its own, in which glibc hands back at once whatever is freed."""
    versions = {"before": {"PYTHONPATH": before}, "now": {}} if before else {"now": {}}
    rows = []
    for method in ("rigl", "set"):
        for block in blocks:
            digests = set()
            for version, path in versions.items():
                command = [sys.executable, __file__, "--case", method, str(block), "--threads", str(threads)]
                variables = os.environ | path | {"MALLOC_MMAP_THRESHOLD_": str(4 << 20)}
                added, seconds, digest = json.loads(subprocess.check_output(command, env=variables))
                rows.append((method, block, version, f"{added:.0f}", f"{seconds:.2f}", digest))
                digests.add(digest)
            if len(digests) > 1:
                sys.exit(f"{method} at block {block} leaves another pattern or other weights than before")
    return markdown_table(("Method", "Block", "Version", "Added, MiB", "CPU seconds", "Digest"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--before", metavar="SRC")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.case:
        torch.set_num_threads(args.threads)
        print(json.dumps(measure_layer(args.case[0], int(args.case[1]))))
        return
    if args.before and not Path(args.before, "regrow").is_dir():
        parser.error(f"--before: {args.before} has no folder regrow; give the src folder of a built checkout")
    print(f"{machine_line()}, {args.threads} thread(s)\n")
    if args.memory or args.before:
        print(memory_table(args.blocks, args.before, args.threads))
    else:
        print(time_table(args.blocks, args.width, args.threads))


if __name__ == "__main__":
    main()
