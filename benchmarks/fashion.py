"""Test accuracy of `fashion-rigl` over three seeds, and RigL against a fixed pattern at density 0.02.

The recipe as it is has to reach 87.8% on average, and RigL has to beat the fixed pattern from the same starting point.
"""

import argparse
from statistics import mean

from engine_runs import train_quietly
from harness import machine_line, markdown_table

TARGET = 0.878
VARIANTS = {
    "dense": {"sparsity": None},
    "RigL at 0.1": {},
    "RigL at 0.02": {"sparsity.density": 0.02},
    "static at 0.02": {"sparsity.density": 0.02, "sparsity.method": "static"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with Fashion-MNIST's IDX files; without it they are downloaded")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    common = {"data.path": options.data, "compute.threads": options.threads}
    results = {name: [] for name in VARIANTS}
    for seed in options.seeds:
        for name, settings in VARIANTS.items():
            results[name].append(train_quietly("fashion-rigl", {**common, **settings, "seed": seed}))

    accuracy = {name: mean(run["val"]["accuracy"] for run in runs) for name, runs in results.items()}
    seconds = {name: min(run["seconds"] for run in runs) for name, runs in results.items()}
    header = ["model", "weights", *(f"seed {seed}" for seed in options.seeds), "mean", "time against dense"]
    rows = []
    for name, runs in results.items():
        scores = [f"{score:.2%}" for score in [*(run["val"]["accuracy"] for run in runs), accuracy[name]]]
        rows.append([name, f"{runs[0]['nonzeros']:,}", *scores, f"{seconds[name] / seconds['dense']:.2f}x"])
    print(machine_line(), markdown_table(header, rows), sep="\n\n")

    if accuracy["RigL at 0.1"] < TARGET:
        raise SystemExit(f"fashion-rigl is below its target of {TARGET:.1%}")
    if accuracy["RigL at 0.02"] <= accuracy["static at 0.02"]:
        raise SystemExit("RigL does not beat the static pattern at density 0.02")


if __name__ == "__main__":
    main()
