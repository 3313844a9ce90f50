"""What `regrow plan` takes for a model of 7B weights on 64 processes, and how near its memory is to that of small runs.

    python benchmarks/plan.py
    python benchmarks/plan.py --only large

The small runs and their peaks are those of memory.py. The exit status is 1 if a large plan takes over 30 seconds of
processor time or 1 GiB, or if an estimate is more than 20% from its run.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from memory import EMPTY, MIB, MODELS, RIGL, empty_training_peak, peak_of, write_recipe

LARGE = {
    "task": "language",
    "model": {"width": 4096, "depth": 34, "heads": 32, "context": 4096},
    "data": {"generated": 4_000_000, "vocab_size": 32_000},
    "batch": {"size": 512, "micro": 1},
    "optimizer": {"name": "adamw", "lr": 3e-4},
    "layout": {"replicas": 8, "stages": 8, "shard_optimizer": True},
}
MOST_SECONDS, MOST_BYTES, TOLERANCE = 30, 1 << 30, 0.2


def plan_of(recipe: Path, *flags: object) -> dict:
    command = [sys.executable, "-m", "regrow", "plan", recipe, "--json", *flags]
    return json.loads(subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE).stdout)


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def large(scratch: Path, sparsity: dict | None) -> tuple[list[object], bool]:
    (recipe := scratch / "large.yaml").write_text(json.dumps(LARGE | {"sparsity": sparsity}))
    before = processor_seconds()
    peak = peak_of("plan", recipe)
    seconds, split = processor_seconds() - before, plan_of(recipe)["split"]
    most = (
        max(each[key] for each in split[part]) / MIB / 1024
        for part, key in (("memory", "total"), ("traffic", "stages"), ("traffic", "replicas"))
    )
    weights = sum(stage["parameters"] for stage in split["stages"])
    row = [f"{weights / 1e9:.1f}B", f"{seconds:.1f}", round(peak / MIB), *(f"{size:.1f}" for size in most)]
    return row, seconds < MOST_SECONDS and peak < MOST_BYTES


def small(scratch: Path, name: str, stages: int) -> tuple[list[object], bool]:
    recipe = write_recipe(scratch / "model.yaml", **MODELS[name])
    empty = write_recipe(scratch / "empty.yaml", **MODELS[name] | EMPTY)
    estimate = max(each["total"] for each in plan_of(recipe, "--layout.stages", stages)["split"]["memory"])
    peak = peak_of("train", recipe, "--out", scratch / "model", "--layout.stages", stages)
    peak -= empty_training_peak(empty, scratch / "empty", stages)
    error = estimate / peak - 1
    return [name, stages, round(estimate / MIB), round(peak / MIB), f"{error:+.0%}"], abs(error) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["large", *MODELS])
    only = parser.parse_args().only
    plans, runs = [], []
    for sparsity in (None, RIGL) if only in (None, "large") else ():
        with tempfile.TemporaryDirectory() as scratch:
            plans.append(large(Path(scratch), sparsity))
    for name, stages in ((name, stages) for name in MODELS if only in (None, name) for stages in (1, 4)):
        with tempfile.TemporaryDirectory() as scratch:
            runs.append(small(Path(scratch), name, stages))
            print(*runs[-1][0], file=sys.stderr)

    from harness import machine_line, markdown_table  # last, since a child starts from its parent's peak

    print(f"\n{machine_line()}")
    computed = ["Fullest process, GiB", "GiB a step to stages", "To replicas"]
    for header, results in (
        (["Stored weights", "Processor seconds", "Peak MiB", *computed], plans),
        (["Model", "Stages", "Estimate, MiB", "Measured above an empty run", "Error"], runs),
    ):
        if results:
            print("\n" + markdown_table(header, [row for row, _ in results]))
    sys.exit(not all(met for _, met in plans + runs))


if __name__ == "__main__":
    main()
